# Neither Ray's traffic nor the shards' is encrypted, so only the server's port is open to others.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embserve-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: embserve-ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: embserve-ray}
    - ports:
        - port: 8000
