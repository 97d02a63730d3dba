# Lets the sync sidecar reach the bucket. A policy applies to a whole pod, so the server's
# container gets the same access.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embserve-sync
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: embserve}
  policyTypes: [Egress]
  egress:
    # DNS may be served by a pod or by a cache on the node, so this rule names no destination.
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
    # A policy can't name a host. Add `to` if you know your store's addresses, and add your
    # store's port if it is not 443.
    - ports:
        - port: 443
    # Clouds give a pod its credentials from a link-local address. GKE also uses port 988.
    # Delete this rule if the credentials are in the secret embserve-storage.
    - to:
        - ipBlock: {cidr: 169.254.0.0/16}
      ports:
        - port: 80
        - port: 988
