apiVersion: v1
kind: Service
metadata:
  name: embserve
  labels: {app.kubernetes.io/name: embserve}
spec:
  selector: {app.kubernetes.io/name: embserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: embserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: embserve}
