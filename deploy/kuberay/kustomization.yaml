# See docs/scaling.md. The image is built with `--build-arg EXTRAS=ray`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../kubernetes/base
  - cluster.yaml
  - network-policy.yaml
images:
  - {name: registry.example.com/embserve, newTag: 0.1.0-ray}
patches:
  - path: front-end.yaml
  # Each front end starts shards of its own, so more of them would need more workers.
  - patch: |-
      $patch: delete
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: embserve}
