# Policies add up. To allow more traffic, add another policy that selects the same pods, as
# ../object-storage and ../../kuberay do. The kubelet's probes need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: embserve}
  # There is no egress rule, because a server without shards opens no connections.
  policyTypes: [Ingress, Egress]
  ingress:
    # Callers are the pods of this namespace, and of every namespace that has this label.
    - from:
        - podSelector: {}
        - namespaceSelector:
            matchLabels: {embserve-client: "true"}
      ports:
        - port: 8000
        - port: 8001
    # Prometheus scrapes the HTTP port. Put the name of its namespace here.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8000
