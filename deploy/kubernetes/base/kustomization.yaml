apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, service.yaml, autoscaler.yaml, network-policy.yaml]
images:
  # Where you pushed the image.
  - {name: embserve, newName: registry.example.com/embserve, newTag: 0.1.0}
