apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: embserve-ray
spec:
  headGroupSpec:
    # With no CPUs to reserve, the head gets no shard.
    rayStartParams: {num-cpus: "0", include-dashboard: "false", node-manager-port: "6380"}
    template:
      metadata:
        labels: &labels {app.kubernetes.io/part-of: embserve-ray}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext: &user {runAsNonRoot: true, runAsUser: 10001, runAsGroup: 10001}
        containers:
          - name: ray
            image: registry.example.com/embserve
            env: &env
              - {name: HOME, value: /tmp}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: embserve, key: ray-token}
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {cpu: "1", memory: 4Gi}
            # KubeRay's own probes need Ray's dashboard, which the image lacks.
            readinessProbe: &probe
              tcpSocket: {port: 6380}
              failureThreshold: 12
            livenessProbe: *probe
  workerGroupSpecs:
    - groupName: shards
      # Four shards times two replicas, and a spare for Ray to restart one on.
      replicas: 9
      minReplicas: 9
      maxReplicas: 9
      # Rows never pass through Ray's object store.
      rayStartParams: {object-store-memory: "100000000", node-manager-port: "6380"}
      template:
        metadata:
          labels: *labels
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          securityContext: *user
          # Ray keeps replicas on different pods, and this keeps pods on different machines.
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector:
                    matchLabels: {ray.io/cluster: embserve-ray, ray.io/group: shards}
          containers:
            - name: ray
              image: registry.example.com/embserve
              env: *env
              # For 100 GB of tables: a quarter of them, twice over during a swap, in the 94%
              # of the limit that the shards leave themselves under Ray's threshold.
              resources:
                requests: {cpu: "4", memory: 56Gi}
                limits: {cpu: "4", memory: 56Gi}
              readinessProbe: *probe
              livenessProbe: *probe
              volumeMounts:
                - {name: models, mountPath: /models, readOnly: true}
          volumes:
            - name: models
              persistentVolumeClaim: {claimName: embserve-models}
