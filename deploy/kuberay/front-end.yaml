apiVersion: apps/v1
kind: Deployment
metadata:
  name: embserve
spec:
  # A second front end would wait for workers that the first one's shards hold.
  strategy: {$patch: replace, type: Recreate}
  template:
    metadata:
      labels: {app.kubernetes.io/part-of: embserve-ray}
    spec:
      containers:
        - name: embserve
          # The server must be on a Ray node, so its pod becomes one that gets no shard.
          command:
            - sh
            - -c
            - >-
              ray start --address "$EMBSERVE_RAY" --num-cpus 0 --object-store-memory 100000000
              && exec embserve serve /models "$@"
            - embserve
          env:
            - name: EMBSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: embserve, key: api-key}
            - {name: EMBSERVE_RAY, value: "embserve-ray-head-svc:6379"}
            - {name: EMBSERVE_SHARDS, value: "4"}
            - {name: EMBSERVE_REPLICAS, value: "2"}
            # All of a worker's, so that each gets one shard.
            - {name: EMBSERVE_SHARD_CPUS, value: "4"}
            - {name: HOME, value: /tmp}
            - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: embserve, key: ray-token}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: scratch
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
