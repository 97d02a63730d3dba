apiVersion: apps/v1
kind: Deployment
metadata:
  name: embserve
  labels: {app.kubernetes.io/name: embserve}
spec:
  # No `replicas`: that is the autoscaler's, and each apply would reset it.
  selector:
    matchLabels: {app.kubernetes.io/name: embserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: embserve}
    spec:
      # Otherwise the Service, by its name, sets variables that the server takes for its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The drain, then 25 seconds for accepted requests, then the log's flush.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: embserve}
      containers:
        - name: embserve
          image: embserve
          # Routers hear of a pod's end a few seconds after its SIGTERM, and send until then.
          args: [--watch, --drain-seconds, "10"]
          env:
            - name: EMBSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: embserve, key: api-key}
            - name: EMBSERVE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: embserve, key: admin-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          # Threads follow the CPU limit. Memory must hold a swap: see `embserve inspect`.
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          # The server is live while its models load. This waits for Python, and for any shards.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: embserve-models}
