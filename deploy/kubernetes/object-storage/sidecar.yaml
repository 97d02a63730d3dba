apiVersion: apps/v1
kind: Deployment
metadata:
  name: embserve
spec:
  template:
    spec:
      initContainers:
        - name: sync
          image: rclone/rclone:1.71.0
          # Makes it a sidecar, from Kubernetes 1.29. The server starts once its probe has passed.
          restartPolicy: Always
          command: [sh, /scripts/sync.sh]
          args: [":s3,env_auth:BUCKET/models", /models, /tmp/synced]
          env:
            - name: SYNC_MAX_MIB
              valueFrom:
                resourceFieldRef: {resource: limits.ephemeral-storage, divisor: 1Mi}
          # Credentials and RCLONE_* settings, unless the pod has an identity of its own.
          envFrom:
            - secretRef: {name: embserve-storage, optional: true}
          startupProbe:
            exec: {command: [test, -e, /tmp/synced]}
            periodSeconds: 2
            failureThreshold: 1800
          resources:
            # This size is the room for the pod's copy of the bucket. It is set only here.
            requests: {cpu: 500m, memory: 512Mi, ephemeral-storage: &room 20Gi}
            limits: {cpu: 500m, memory: 512Mi, ephemeral-storage: *room}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: sync-script, mountPath: /scripts}
            - {name: sync-state, mountPath: /tmp}
      containers:
        - name: embserve
          # The pod's limit is the sum over its containers, and it also has to cover their logs.
          resources:
            requests: {ephemeral-storage: 1Gi}
            limits: {ephemeral-storage: 1Gi}
          volumeMounts:
            # So that the server refuses an update or a pin, which the next sync would undo.
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: null
          emptyDir: {sizeLimit: *room}
        - name: sync-script
          configMap: {name: embserve-sync}
        - name: sync-state
          emptyDir: {sizeLimit: 16Mi}
