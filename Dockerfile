# docker build -t embserve .                      for the CPU
# docker build -t embserve:cuda --target cuda .   for NVIDIA GPUs

# Debian, Ubuntu, or an image made from one. Its own python3 is used, if it has one.
ARG BASE_IMAGE=debian:trixie-slim

FROM ${BASE_IMAGE} AS interpreter
ARG DEBIAN_FRONTEND=noninteractive
# Versions follow the base image, whose archive drops a version once it has a security fix.
# hadolint ignore=DL3008
RUN command -v python3 || { \
      apt-get update \
      && apt-get install --yes --no-install-recommends ca-certificates python3 \
      && rm -rf /var/lib/apt/lists/*; \
    }


FROM interpreter AS toolchain
ARG DEBIAN_FRONTEND=noninteractive
# Debian's own Python keeps its headers and venv in packages apart.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && if [ "$(command -v python3)" = /usr/bin/python3 ]; then \
         apt-get install --yes --no-install-recommends python3-dev python3-venv; \
       fi \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/embserve
ENV PATH=/opt/embserve/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src


FROM toolchain AS cuda-build
ARG PIP_CERT PIP_INDEX_URL
ARG TORCH=torch==2.13.0
# On Linux, the torch in pip's own index is the CUDA build.
ARG TORCH_INDEX_URL
ARG CUDA_VERSION=13.0
ARG CUDAARCHS="75-real;80-real;90-real;80-virtual"
# hadolint ignore=DL3013 # The pin is in TORCH.
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"
RUN pip install --no-cache-dir --target /opt/nvcc \
      "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==${CUDA_VERSION}.*" \
    && ln -s /opt/nvcc/nvidia/cu"${CUDA_VERSION%%.*}" /opt/cuda \
    && ln -s lib /opt/cuda/lib64
COPY . .
# hadolint ignore=DL3013 # It installs this folder.
RUN PATH="/opt/cuda/bin:$PATH" EMBSERVE_CUDA=ON pip install --no-cache-dir ".[catalog,experiments,grpc]"


FROM toolchain AS cpu-build
ARG PIP_CERT PIP_INDEX_URL
# A requirement, or a wheel's URL or path.
ARG TORCH=torch==2.13.0
# `cpu` stands for PyTorch's own index of CPU builds, which uv knows. Empty means pip's index.
ARG TORCH_INDEX_URL=cpu
# hadolint ignore=DL3013 # The pin is in TORCH.
RUN if [ "$TORCH_INDEX_URL" = cpu ]; then \
      pip install --no-cache-dir --target /opt/uv 'uv>=0.8' \
      && /opt/uv/bin/uv pip install --no-cache --python /opt/embserve --torch-backend cpu "$TORCH"; \
    else \
      pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH"; \
    fi
COPY . .
# Set this to `ray` to serve from shards. The image always has the other extras.
ARG EXTRAS
# hadolint ignore=DL3013 # It installs this folder.
RUN EMBSERVE_CUDA=OFF pip install --no-cache-dir ".[catalog,experiments,grpc${EXTRAS:+,$EXTRAS}]"


FROM interpreter AS runtime
RUN groupadd --gid 10001 embserve \
    && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin embserve \
    && install --directory --owner 10001 --group 10001 /models
COPY deploy/container/ /usr/local/libexec/embserve/
ENV PATH=/opt/embserve/bin:$PATH EMBSERVE_HOST=0.0.0.0 EMBSERVE_PORT=8000 EMBSERVE_GRPC_PORT=8001
# By number, so that Kubernetes can tell that it isn't root.
USER 10001:10001
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
  CMD ["python3", "-I", "-S", "/usr/local/libexec/embserve/healthcheck.py"]
ENTRYPOINT ["sh", "/usr/local/libexec/embserve/entrypoint.sh"]


FROM runtime AS cuda
COPY --from=cuda-build /opt/embserve /opt/embserve
ENV EMBSERVE_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver's libraries and tools here, and doesn't tell the loader.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin


# Last, so that it is the default.
FROM runtime AS cpu
COPY --from=cpu-build /opt/embserve /opt/embserve
