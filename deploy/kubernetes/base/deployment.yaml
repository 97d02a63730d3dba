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
      # Otherwise a Service named embserve sets EMBSERVE_PORT to its URL, and one named
      # embserve-grpc sets EMBSERVE_GRPC_PORT.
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
        # Delete this constraint if your nodes have no zone label. The scheduler applies neither
        # constraint to a node that lacks one of the two labels.
        - maxSkew: 1
          topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: embserve}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: embserve}
      containers:
        - name: embserve
          image: embserve
          args:
            - --watch
            # Routers hear of a pod's end a few seconds after its SIGTERM, and send until then.
            - --drain-seconds=10
            # A Service balances connections, so callers reach a new replica only by reconnecting.
            - --max-connection-seconds=60
            # By default, one broken model keeps every new pod unready. To let only some models
            # decide readiness, name them:
            # - --require=ranker,home
          env:
            - name: EMBSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: embserve, key: api-key}
            - name: EMBSERVE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: {name: embserve, key: admin-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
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
            # Set readOnly to false to allow updates, load and unload through the server.
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: embserve-models}
