apiVersion: v1
kind: Service
metadata:
  name: embserve
  labels: {app.kubernetes.io/name: embserve}
spec:
  selector: {app.kubernetes.io/name: embserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    # This tells a gateway or a mesh to use HTTP/2 without TLS. Remove it if the server has TLS.
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: embserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: embserve}
