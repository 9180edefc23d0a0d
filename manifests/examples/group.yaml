# Two workers that start together or not at all. A Job needs only group-size: see docs/groups.md.
apiVersion: v1
kind: Pod
metadata:
  name: worker-0
  annotations:
    gpuslice.dev/group: train
    gpuslice.dev/group-size: "2"
    nvidia.com/container.app.gpu-memory.request: 8Gi
spec:
  containers:
    - name: app
      image: gpuslice.test/workload:1
      command: [gpu, alloc, --hold, "4096"]
---
apiVersion: v1
kind: Pod
metadata:
  name: worker-1
  annotations:
    gpuslice.dev/group: train
    gpuslice.dev/group-size: "2"
    nvidia.com/container.app.gpu-memory.request: 8Gi
spec:
  containers:
    - name: app
      image: gpuslice.test/workload:1
      command: [gpu, alloc, --hold, "4096"]
