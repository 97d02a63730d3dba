# Neither Ray's traffic nor the shards' is encrypted, so only Ray's own pods may reach those ports.
# The base's policy lets callers and Prometheus reach the front end.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embserve-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: embserve-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: embserve-ray}
---
# The base's policy allows no egress, but the front end must find and reach Ray and the shards.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embserve-front-end
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: embserve}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: embserve-ray}
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
