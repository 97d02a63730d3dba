# The base, with each pod keeping its own copy of a bucket in place of the shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, network-policy.yaml]
patches:
  - path: sidecar.yaml
configMapGenerator:
  - name: embserve-sync
    files: [sync.sh]
