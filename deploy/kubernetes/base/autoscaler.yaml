# The two loads come from ../monitoring. Until they do, this adds replicas by CPU and removes none.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: embserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: embserve}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: embserve
        target: {type: Utilization, averageUtilization: 60}
    # Small requests can saturate the HTTP workers while the pod's other cores idle.
    - type: Pods
      pods:
        metric: {name: embserve_event_loop_load}
        target: {type: AverageValue, averageValue: 600m}
    # Batch workers that wait for a GPU use little CPU.
    - type: Pods
      pods:
        metric: {name: embserve_worker_load}
        target: {type: AverageValue, averageValue: 600m}
  behavior:
    # A replica takes as long to come back as its tables take to load.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
