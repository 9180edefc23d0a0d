# Rendered from manifests/chart by `make generate`, with default values, for Kubernetes 1.34.3.
# Set both images before you apply it: docs/install.md says how.
---
apiVersion: v1
kind: Namespace
metadata:
  name: gpuslice
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
# Source: gpuslice/templates/holders.yaml
# It owns the pods that have it, so they go with it.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuslice-holder
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
value: 1000000000
preemptionPolicy: Never
---
# Source: gpuslice/templates/holders.yaml
# It owns the pods that have it, so they go with it.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuslice-placeholder
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
value: 0
preemptionPolicy: Never
---
# Source: gpuslice/templates/priority.yaml
# An upgrade starts each new pod beside the old one. With a system class, that would evict users' pods on a full node.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: gpuslice
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
value: 1000000000 # the highest below the system classes
preemptionPolicy: Never
---
# Source: gpuslice/templates/extender.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gpuslice-extender
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: extender
---
# Source: gpuslice/templates/enforcer-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-enforcer
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
---
# Source: gpuslice/templates/extender-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuslice-extender
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
---
# Source: gpuslice/templates/certificates.yaml
# The extender fills this. Made here, it spares the extender the right to create Secrets.
apiVersion: v1
kind: Secret
metadata:
  name: gpuslice-tls
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
type: Opaque
---
# Source: gpuslice/templates/extender.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: gpuslice-scheduler
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
data:
  scheduler.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    leaderElection:
      resourceNamespace: "gpuslice"
      resourceName: gpuslice-scheduler
      # With the defaults, a takeover can take more than 20 s.
      leaseDuration: 12s
      renewDeadline: 8s
      retryPeriod: 1s
    percentageOfNodesToScore: 100
    profiles:
      - schedulerName: "gpuslice-scheduler"
    extenders:
      - urlPrefix: http://127.0.0.1:8888
        filterVerb: filter
        prioritizeVerb: prioritize
        bindVerb: bind
        preemptVerb: preempt
        weight: 1
        nodeCacheCapable: true
        httpTimeout: 10s
        ignorable: false
        managedResources:
          - name: gpuslice.dev/slices
            ignoredByScheduler: true
          - name: gpuslice.dev/gpu-memory
            ignoredByScheduler: true
---
# Source: gpuslice/templates/enforcer-rbac.yaml
# RBAC cannot keep these to one node. The guards do that for nodes, leases and pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-enforcer
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [gpuslice.dev], resources: [sharingpolicies], verbs: [list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]} # for annotations, since it cannot change a spec
---
# Source: gpuslice/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-extender
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]} # to record holds
  - {apiGroups: [""], resources: [pods/binding, pods/eviction, events], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]} # to choose victims
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]} # where a pod may move
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    resourceNames: [gpuslice-holder, gpuslice-placeholder]
    verbs: [get]
  - {apiGroups: [gpuslice.dev], resources: [sharingpolicies], verbs: [list, watch]}
  - {apiGroups: [gpuslice.dev], resources: [sharingpolicies/status], verbs: [patch]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [gpuslice]
    verbs: [get, list, watch, patch]
---
# Source: gpuslice/templates/viewer.yaml
# For people: gpuslice's commands read the cluster with their caller's own credentials.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuslice-viewer
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: viewer
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
  # What `why` reads of a waiting pod's rollout, volumes and victims.
  - {apiGroups: [apps], resources: [deployments, replicasets], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch]}
  - {apiGroups: [gpuslice.dev], resources: [sharingpolicies], verbs: [get, list, watch]}
---
# Source: gpuslice/templates/enforcer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-enforcer
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-enforcer}
subjects: [{"kind":"ServiceAccount","name":"gpuslice-enforcer","namespace":"gpuslice"}]
---
# Source: gpuslice/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-extender
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuslice-extender}
subjects: [{"kind":"ServiceAccount","name":"gpuslice-extender","namespace":"gpuslice"}]
---
# Source: gpuslice/templates/extender-rbac.yaml
# The cluster's own role follows what its version of kube-scheduler needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-kube-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects: [{"kind":"ServiceAccount","name":"gpuslice-extender","namespace":"gpuslice"}]
---
# Source: gpuslice/templates/extender-rbac.yaml
# The cluster's own role follows what its version of kube-scheduler needs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuslice-volume-scheduler
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects: [{"kind":"ServiceAccount","name":"gpuslice-extender","namespace":"gpuslice"}]
---
# Source: gpuslice/templates/enforcer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-enforcer
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, patch]}
---
# Source: gpuslice/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-extender
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]} # holders and placeholders
  - {apiGroups: [""], resources: [configmaps], verbs: [create]} # RBAC cannot limit this to one name
  - {apiGroups: [""], resources: [configmaps], resourceNames: [gpuslice-moves], verbs: [list, watch, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuslice-extender, gpuslice-scheduler]
    verbs: [get, update]
  - {apiGroups: [""], resources: [secrets], resourceNames: [gpuslice-tls], verbs: [get, list, watch, update]}
---
# Source: gpuslice/templates/holders.yaml
# The extender keeps a disruption budget while holders have slices. This Role owns it, so it goes with this.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-holders-in-use
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [policy], resources: [poddisruptionbudgets], resourceNames: [gpuslice-holders-in-use], verbs: [get, create, patch, delete]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles], resourceNames: [gpuslice-holders-in-use], verbs: [get]}
---
# Source: gpuslice/templates/viewer.yaml
# Reads the enforcers' metrics. In the ClusterRole, it would let viewers call any pod of the cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuslice-viewer
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: viewer
    app.kubernetes.io/version: "0.2.0"
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
# Source: gpuslice/templates/enforcer-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-enforcer
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-enforcer}
subjects: [{"kind":"ServiceAccount","name":"gpuslice-enforcer","namespace":"gpuslice"}]
---
# Source: gpuslice/templates/extender-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-extender
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-extender}
subjects: [{"kind":"ServiceAccount","name":"gpuslice-extender","namespace":"gpuslice"}]
---
# Source: gpuslice/templates/holders.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuslice-holders-in-use
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuslice-holders-in-use}
subjects: [{kind: ServiceAccount, name: gpuslice-extender, namespace: "gpuslice"}]
---
# Source: gpuslice/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: gpuslice-webhook
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
spec:
  selector:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
# Source: gpuslice/templates/enforcer.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-enforcer
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
spec:
  # The runtime lets containers through while no enforcer is connected, so the new one starts first.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: enforcer
  template:
    metadata:
      labels:
        app.kubernetes.io/component: enforcer
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: gpuslice-enforcer
      hostPID: true
      priorityClassName: "gpuslice"
      runtimeClassName: "nvidia"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: [{"operator":"Exists"}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpuslice.dev/dedicated, operator: In, values: ["true"]}
                  - {key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: gpuslice.dev/dedicated, operator: In, values: ["true"]}
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
                  - {key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
      containers:
        - name: enforcer
          image: "gpuslice:0.2.0"
          imagePullPolicy: IfNotPresent
          command: [gpuslice-enforcer]
          args:
            - --namespace=gpuslice
            - --node=$(NODE_NAME)
            - --listen=:9402
            - --kubelet-socket=/var/lib/kubelet/pod-resources/kubelet.sock
            - "--mps-directory=/run/nvidia-mps"
            - "--nri-socket=/var/run/nri/nri.sock"
            - --inject=auto
            - --runtime-class=nvidia
            - --evictor=extender
            - "--cdi-directory=/etc/cdi"
            - "--cdi-directory=/var/run/cdi"
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all} # NVIDIA's runtime allows it only with privileges
          ports:
            - {name: metrics, containerPort: 9402}
          # Not /healthz, or a container that lacks the driver's library would wait as long to be replaced.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          # It fails without the driver's library, which only a new container can get.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources: {"limits":{"memory":"512Mi"},"requests":{"cpu":"100m","memory":"192Mi"}}
          securityContext:
            runAsUser: 0
            privileged: true # to set limits, and to be in the host's cgroup namespace
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: kubelet, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: mps, mountPath: "/run/nvidia-mps", readOnly: true}
            - {name: nri, mountPath: /var/run/nri, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: cdi-0, mountPath: "/etc/cdi", readOnly: true}
            - {name: cdi-1, mountPath: "/var/run/cdi", readOnly: true}
      # Directories and not sockets, because a socket is made anew when its server restarts.
      volumes:
        - name: kubelet
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: Directory}
        - name: mps
          hostPath: {path: "/run/nvidia-mps", type: DirectoryOrCreate}
        - name: nri
          hostPath: {path: "/var/run/nri", type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: cdi-0
          hostPath: {path: "/etc/cdi", type: DirectoryOrCreate}
        - name: cdi-1
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
---
# Source: gpuslice/templates/mps.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuslice-mps
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: mps
    app.kubernetes.io/version: "0.2.0"
spec:
  # A restart ends every sm-sharing workload on the node, so an upgrade leaves that to the admin.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: mps
  template:
    metadata:
      labels:
        app.kubernetes.io/component: mps
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/version: 0.2.0
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # the daemon gets a minute to let its clients' work end
      hostPID: true
      priorityClassName: "gpuslice"
      runtimeClassName: "nvidia"
      imagePullSecrets: []
      nodeSelector: {}
      tolerations: [{"operator":"Exists"}]
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - {key: gpuslice.dev/dedicated, operator: In, values: ["true"]}
                  - {key: nvidia.com/gpu.deploy.client, operator: In, values: ["true"]}
              - matchExpressions:
                  - {key: gpuslice.dev/dedicated, operator: In, values: ["true"]}
                  - {key: nvidia.com/gpu.deploy.client, operator: DoesNotExist}
      containers:
        - name: mps
          image: "gpuslice:0.2.0"
          imagePullPolicy: IfNotPresent
          command: [python, -m, gpuslice_enforcer.mpsd]
          args:
            - "--mps-directory=/run/nvidia-mps"
            - --listen=:9403
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          ports:
            - {name: probes, containerPort: 9403}
          # No liveness probe: the supervisor restarts the daemon, and an old driver has none to restart.
          readinessProbe:
            httpGet: {path: /readyz, port: probes}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {"requests":{"cpu":"50m","memory":"256Mi"}}
          securityContext:
            runAsUser: 0
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: mps, mountPath: "/run/nvidia-mps"}
            - {name: logs, mountPath: /var/log/nvidia-mps}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: mps
          hostPath: {path: "/run/nvidia-mps", type: DirectoryOrCreate}
        - {name: logs, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# Source: gpuslice/templates/extender.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuslice-extender
  namespace: "gpuslice"
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuslice
      app.kubernetes.io/component: extender
  template:
    metadata:
      labels:
        app.kubernetes.io/component: extender
        app.kubernetes.io/name: gpuslice
        app.kubernetes.io/version: 0.2.0
      annotations:
        checksum/configuration: 34c0a7c4073e2390daa8a8b60e68e2d729a74e8d5f0f8631a2ba34acead32ac0
    spec:
      serviceAccountName: gpuslice-extender
      priorityClassName: "gpuslice"
      imagePullSecrets: []
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: []
      affinity: {}
      topologySpreadConstraints:
        # Only a preference, so that one node with room is enough. The pods that an upgrade is about to end do not count.
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gpuslice
              app.kubernetes.io/component: extender
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: extender
          image: "gpuslice:0.2.0"
          imagePullPolicy: IfNotPresent
          command: [gpuslice-extender]
          args:
            - --namespace=gpuslice
            - --listen=127.0.0.1:8888
            - --probe-listen=:9401
            - --webhook-listen=:10250
            - --tls-listen=:8443
            - --advertise=[$(POD_IP)]:8443
            - --drain-seconds=10
            - "--pause-image=registry.k8s.io/pause:3.10"
            - --pause-pull-policy=IfNotPresent
            - --holder-budget=gpuslice-holders-in-use
            - --tls-secret=gpuslice-tls
            - --webhook-configuration=gpuslice
            - --scheduler-name=gpuslice-scheduler
            - --runtime-class=nvidia
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: 9401}
            - {name: webhook, containerPort: 10250}
            - {name: verbs, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"250m","memory":"256Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scheduler, mountPath: /etc/gpuslice/scheduler, readOnly: true}
        - name: kube-scheduler
          image: "registry.k8s.io/kube-scheduler:v1.34.3"
          imagePullPolicy: IfNotPresent
          command: [kube-scheduler]
          args:
            - --config=/etc/gpuslice/scheduler/scheduler.yaml
            - --secure-port=10259
            - --authentication-skip-lookup # which would need a role in kube-system
          ports:
            - {name: scheduler, containerPort: 10259}
          readinessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: scheduler}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {scheme: HTTPS, path: /healthz, port: scheduler}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          resources: {"requests":{"cpu":"100m","memory":"256Mi"}}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scheduler, mountPath: /etc/gpuslice/scheduler, readOnly: true}
      volumes:
        - name: scheduler
          configMap: {name: gpuslice-scheduler}
---
# Source: gpuslice/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: gpuslice
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
  annotations:
    # Or AKS rewrites each namespaceSelector, which Helm 4 takes for a conflict. The match conditions spare its pods.
    admissions.enforcer/disabled: "true"
webhooks:
  # Pods that may get a share of a pool. Most do not, so an outage lets them through. It comes first, so that
  # the next webhook looks after those that do.
  - name: shares.gpuslice.dev
    failurePolicy: Ignore
    matchConditions:
      - name: selects-nodes-and-asks-for-gpus
        expression: >-
          has(object.spec.nodeSelector) &&
          [object.spec.containers, object.spec.?initContainers.orValue([])].exists(containers,
          containers.exists(container, 'nvidia.com/gpu' in container.?resources.?limits.orValue({})))
      - name: is-not-gpuslices-own
        expression: >-
          object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'
    clientConfig:
      service: {namespace: "gpuslice", name: gpuslice-webhook, path: /mutate}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 3
  # Pods that ask for a slice. While the webhook is down they are refused, and no other pod is.
  - name: requests.gpuslice.dev
    failurePolicy: Fail
    matchConditions:
      - name: has-a-gpuslice-key
        expression: >-
          object.metadata.?annotations.orValue({}).exists(key, key.matches(
          '^(gpu-(fraction|memory)([.]limit)?$|gpu-fraction-(num-devices|container-name)$|(nvidia[.]com|kai[.]scheduler)/container[.]|gpuslice[.]dev/)'))
          || [object.spec.containers, object.spec.?initContainers.orValue([])].exists(containers,
          containers.exists(container, 'gpuslice.dev/gpu-memory' in container.?resources.?limits.orValue({})))
    clientConfig:
      service: {namespace: "gpuslice", name: gpuslice-webhook, path: /mutate}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    reinvocationPolicy: IfNeeded
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
  # Pods with a key or resource that may be misspelt, or another system's. An outage lets them through.
  - name: spelling.gpuslice.dev
    failurePolicy: Ignore
    matchConditions:
      - name: has-a-similar-key
        expression: >-
          object.metadata.?annotations.orValue({}).exists(key, key.matches('(?i)gpu|fraction|^[^/]*memory|numa-bind'))
          || [object.spec.containers, object.spec.?initContainers.orValue([])].exists(containers,
          containers.exists(container, container.?resources.?limits.orValue({}).exists(name,
          name.matches('/(v?gpu.|vcuda)|^(gpuslice[.]dev/|koordinator[.]sh/gpu)'))))
    clientConfig:
      service: {namespace: "gpuslice", name: gpuslice-webhook, path: /spelling}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 2
  # Containers that `kubectl debug` adds to a pod with slices. While the webhook is down they are refused.
  - name: ephemeral.gpuslice.dev
    failurePolicy: Fail
    matchConditions:
      - name: has-a-gpuslice-key
        expression: >-
          object.metadata.?annotations.orValue({}).exists(key, key.matches(
          '^(gpu-(fraction|memory)([.]limit)?$|gpu-fraction-(num-devices|container-name)$|(nvidia[.]com|kai[.]scheduler)/container[.]|gpuslice[.]dev/)'))
    clientConfig:
      service: {namespace: "gpuslice", name: gpuslice-webhook, path: /ephemeral}
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers]}
    reinvocationPolicy: IfNeeded
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 10
  # Warnings for whoever applies a workload, since only its controller hears what is said of its pods.
  - name: workloads.gpuslice.dev
    failurePolicy: Ignore
    matchConditions:
      - name: is-not-made-by-a-controller
        expression: "!has(object.metadata.ownerReferences)"
      - name: may-ask-for-a-slice
        expression: >-
          [dyn(object), dyn(object).spec.?jobTemplate.orValue(dyn(object))].exists(owner,
          owner.?metadata.?annotations.orValue({}).exists(key, key.matches('gpu'))
          || owner.spec.?template.?metadata.?annotations.orValue({}).exists(key, key.matches('(?i)gpu'))
          || owner.spec.?template.?spec.?containers.orValue([]).exists(container,
          container.?resources.?limits.orValue({}).exists(name, name.matches('/(v?gpu.|vcuda)'))))
    clientConfig:
      service: {namespace: "gpuslice", name: gpuslice-webhook, path: /workload}
    rules:
      - operations: [CREATE, UPDATE]
        apiGroups: [apps, batch]
        apiVersions: [v1]
        resources: [deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 2
---
# Source: gpuslice/templates/flow-control.yaml
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: gpuslice-enforcer-leases
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: enforcer
    app.kubernetes.io/version: "0.2.0"
spec:
  priorityLevelConfiguration: {name: node-high}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: gpuslice-enforcer, namespace: "gpuslice"}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: ["gpuslice"]
          verbs: [get, create, update, patch, list]
---
# Source: gpuslice/templates/flow-control.yaml
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: gpuslice-extender-leases
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/component: extender
    app.kubernetes.io/version: "0.2.0"
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: gpuslice-extender, namespace: "gpuslice"}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: ["gpuslice"]
          verbs: [get, create, update, patch]
---
# Source: gpuslice/templates/guard-enforcer.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-enforcer
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status, pods, pods/status]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [leases]}
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [events]}
  matchConditions:
    - name: by-an-enforcer
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice:gpuslice-enforcer'
  variables:
    # The API server puts this in the token of a pod that is on a node.
    - name: ownNode
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([''])[0]
    - {name: kind, expression: request.kind.kind}
    - {name: before, expression: dyn(oldObject)}
    - {name: after, expression: dyn(object)}
    # Listing what may change, and not what may not, also covers the fields of later versions.
    - name: parts
      expression: >-
        [
          [variables.before.spec, variables.after.spec, dyn([])],
          [variables.before.status, variables.after.status, dyn(['conditions'])],
          [variables.before.metadata, variables.after.metadata, dyn(['annotations', 'managedFields'])],
          [dyn(variables.before.metadata.?annotations.orValue({})),
           dyn(variables.after.metadata.?annotations.orValue({})), dyn(['gpuslice.dev/inventory'])]
        ]
    - name: podParts
      expression: >-
        [
          [variables.before.spec, variables.after.spec, dyn([])],
          [variables.before.status, variables.after.status, dyn([])],
          [variables.before.metadata, variables.after.metadata, dyn(['annotations', 'managedFields'])]
        ]
    - {name: oldNotes, expression: "variables.before.metadata.?annotations.orValue({})"}
    - {name: newNotes, expression: "variables.after.metadata.?annotations.orValue({})"}
    - name: otherConditions
      expression: >-
        [variables.before, variables.after].map(node, node.status.?conditions.orValue([]).filter(condition,
        condition.type != 'gpu-fractioning.nvidia.com/Ready'))
  validations:
    - expression: variables.ownNode != ''
      reason: Forbidden
      message: "gpuslice: this token names no node. Run the enforcer with the token of its own pod"
    - expression: >-
        variables.kind != 'Event' || variables.after.involvedObject.?kind.orValue('') == 'Pod'
        && variables.after.source.?component.orValue('') == 'gpuslice-enforcer'
      reason: Forbidden
      message: "gpuslice: an enforcer may write Events only about pods, and in its own name"
    - expression: variables.kind != 'Pod' || variables.before.spec.?nodeName.orValue('') == variables.ownNode
      reason: Forbidden
      messageExpression: "'gpuslice: the enforcer of ' + variables.ownNode + ' may report only on the pods of that node'"
    - expression: >-
        variables.kind != 'Pod'
        || variables.podParts.all(part, [part[0], part[1]].all(side, side.all(key,
        key in part[2] || key in part[0] && key in part[1] && part[0][key] == part[1][key])))
        && [variables.oldNotes, variables.newNotes].all(side, side.all(key,
        key in variables.oldNotes && key in variables.newNotes && variables.oldNotes[key] == variables.newNotes[key]
        || key.matches('^gpuslice[.]dev/(idle-since$|(resize-waits|followed-request)[.])')
        || key.startsWith('gpuslice.dev/resizing-from.') && !(key in variables.newNotes)))
      reason: Forbidden
      message: "gpuslice: on a pod, an enforcer may only confirm a resize, and report its use and idleness"
    - expression: variables.kind in ['Event', 'Pod'] || variables.after.metadata.name == variables.ownNode
      reason: Forbidden
      messageExpression: "'gpuslice: the enforcer of ' + variables.ownNode + ' may write only its own Node and Lease'"
    - expression: >-
        variables.kind != 'Node' || variables.otherConditions[0] == variables.otherConditions[1]
        && variables.parts.all(part, [part[0], part[1]].all(side, side.all(key,
        key in part[2] || key in part[0] && key in part[1] && part[0][key] == part[1][key])))
      reason: Forbidden
      message: "gpuslice: an enforcer may change only its node's inventory and readiness condition"
---
# Source: gpuslice/templates/guard-pods.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-pods
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # Each of these can write a pod's annotations, and a rule on one does not see the others.
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [pods, pods/status, pods/binding, bindings]
  variables:
    - name: before
      expression: "oldObject == null ? {} : dyn(oldObject).metadata.?annotations.orValue({})"
    - name: after
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: changed
      expression: >-
        (variables.before.filter(key, !(key in variables.after)) + variables.after.filter(key,
        !(key in variables.before) || variables.before[key] != variables.after[key])).filter(key,
        key != 'gpuslice.dev/woken-at' && key.matches(
        '^(gpu-(fraction|memory)([.]limit)?$|gpu-fraction-(num-devices|container-name)$|(nvidia[.]com|kai[.]scheduler)/container[.]|gpuslice[.]dev/)'))
    - name: assigned
      expression: >-
        variables.changed.filter(key, key.matches(
        '[.]gpus[.]devices$|^gpuslice[.]dev/(holders|max-neighbours|max-run-seconds|idle-seconds|class-follows-use)$'))
    # What gpuslice writes on a running pod. The guard gpuslice-enforcer narrows this for enforcers.
    - name: reported
      expression: >-
        variables.changed.filter(key, key.matches(
        '^gpuslice[.]dev/(resize-pending|idle-since|(resizing-from|first-request|resize-waits|followed-request)[.])'))
    - name: resizes
      expression: variables.changed.filter(key, key.matches('^gpuslice[.]dev/resize([.]|$)'))
    - name: byExtender
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice:gpuslice-extender'
    - name: byEnforcer
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice:gpuslice-enforcer'
    - name: isBound
      expression: request.operation == 'UPDATE' && has(dyn(oldObject).spec.nodeName)
    # An author may want another size, and only the extender grants one, to a container that has a slice.
    - name: fixedOnceBound
      expression: >-
        variables.changed.filter(key, !(key in variables.resizes || key == 'gpuslice.dev/follow-use'
        || key in variables.reported || variables.byExtender && key in variables.before && key in variables.after
        && key.matches('^nvidia[.]com/container[.][^.]*[.]gpu-memory[.](request|limit)$')))
    # Runtimes and their plugins add the devices that these name. The webhook judges them only in a new pod.
    - name: otherDevices
      expression: >-
        variables.after.filter(key, key.matches('^((nvidia[.])?cdi[.]k8s[.]io|devices[.]gke[.]io)/')
        && variables.before[?key].orValue('') != variables.after[key])
    - name: byScheduler
      expression: >-
        request.userInfo.username in ["system:serviceaccount:gpuslice:gpuslice-extender"]
    - name: choosesNode
      expression: request.operation == 'CREATE' && (request.kind.kind == 'Binding' || has(dyn(object).spec.nodeName))
    - name: isEdit
      expression: request.operation == 'UPDATE' && size(variables.changed) > 0
    - name: requested
      expression: >-
        variables.changed.filter(key, key in variables.after && key.matches(
        '^(gpu-(fraction|memory)|gpuslice[.]dev/(whole-gpus|shares|class)|nvidia[.]com/container[.][^.]*[.]gpu-memory[.](request|limit))$'))
  validations:
    - expression: variables.byScheduler || size(variables.assigned) == 0
      reason: Forbidden
      messageExpression: >-
        'gpuslice: only the scheduler may set, change or remove ' + variables.assigned[0] +
        '. If this pod is a copy of a running one, leave that annotation out'
    - expression: variables.byScheduler || !variables.choosesNode || size(variables.changed) == 0
      reason: Forbidden
      messageExpression: >-
        'gpuslice: only the scheduler may choose the node of a pod with ' + variables.changed[0] +
        '. Use a node selector'
    - expression: size(variables.reported) == 0 || variables.isBound && (variables.byExtender || variables.byEnforcer)
      reason: Forbidden
      messageExpression: >-
        'gpuslice: only gpuslice may set, change or remove ' + variables.reported[0] +
        '. If this pod is a copy of a running one, leave that annotation out'
    - expression: variables.isBound || !variables.resizes.exists(key, key in variables.after)
      reason: Forbidden
      messageExpression: >-
        'gpuslice: ' + variables.resizes[0] + ' can be set only on a pod that is already on a node. ' +
        'Change its request instead'
    - expression: "!variables.isBound || size(variables.fixedOnceBound) == 0"
      reason: Forbidden
      messageExpression: >-
        'gpuslice: ' + variables.fixedOnceBound[0] + ' cannot change once the pod is on a node. ' +
        'Create a new pod with the new request, or change its size with gpuslice resize'
    - expression: >-
        size(variables.otherDevices) == 0 || request.operation == 'CREATE' && request.kind.kind == 'Pod'
        || request.kind.kind == 'Pod' && !variables.after.exists(key, key.matches(
        '^(gpu-(fraction|memory)([.]limit)?$|gpu-fraction-(num-devices|container-name)$|(nvidia[.]com|kai[.]scheduler)/container[.]|gpuslice[.]dev/)'))
      reason: Forbidden
      messageExpression: >-
        'gpuslice: ' + variables.otherDevices[0] + ' could add a GPU to a pod with slices, ' +
        'so it can be set only when the pod is created'
    # Each of these pods could be bound with a request and no assignment, which closes all the GPUs of its node.
    - expression: >-
        !variables.isEdit || variables.byScheduler || variables.before.exists(key, key.matches(
        '^(gpu-(fraction|memory)|gpuslice[.]dev/(whole-gpus|shares|class)|nvidia[.]com/container[.][^.]*[.]gpu-memory[.](request|limit))$'))
      reason: Forbidden
      messageExpression: >-
        'gpuslice: ' + variables.changed[0] + ' cannot be given to a pod that was created with no request. ' +
        'Create a new pod with the request'
    - expression: >-
        variables.byScheduler || variables.choosesNode || !variables.requested.exists(key, key.startsWith('gpuslice.dev/'))
        || !(dyn(object).spec.schedulerName in [])
      reason: Forbidden
      messageExpression: >-
        'gpuslice: ' + dyn(object).spec.schedulerName + ' cannot assign a GPU for ' +
        variables.requested.filter(key, key.startsWith('gpuslice.dev/'))[0] + '. Use gpu-fraction or gpu-memory'
    - expression: >-
        variables.byScheduler || variables.choosesNode || size(variables.requested) == 0
        || dyn(object).spec.schedulerName in []
        || (dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])).exists(container,
        quantity(container.?resources.?limits[?'gpuslice.dev/slices'].orValue('0')).isGreaterThan(quantity('0')))
      messageExpression: >-
        'gpuslice: this pod has ' + variables.requested[0] + ', but the gpuslice webhook did not prepare it. ' +
        'Put the request in the manifest of a new pod, or ask an admin to run gpuslice doctor'
      reason: Forbidden
---
# Source: gpuslice/templates/guard-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-policy
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpuslice.dev], apiVersions: [v1alpha1], operations: [CREATE, UPDATE], resources: [sharingpolicies]}
  matchConditions:
    - name: changes-the-spec
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: teams
      expression: object.spec.?teams.orValue([])
    - name: classes
      expression: object.spec.?classes.orValue([]).filter(c, has(c.namespaces))
    - name: teamClashes
      expression: >-
        variables.teams.map(a, variables.teams
        .filter(b, a.name < b.name && a.?pool.orValue('') == b.?pool.orValue('') && sets.intersects(a.namespaces, b.namespaces))
        .map(b, a.name + ' and ' + b.name + ' both list the namespace ' + a.namespaces.filter(n, n in b.namespaces)[0]))
        .filter(found, size(found) > 0)
    - name: classClashes
      expression: >-
        variables.classes.map(a, variables.classes
        .filter(b, a.name < b.name && sets.intersects(a.namespaces, b.namespaces))
        .map(b, a.name + ' and ' + b.name + ' both list the namespace ' + a.namespaces.filter(n, n in b.namespaces)[0]))
        .filter(found, size(found) > 0)
  validations:
    - expression: size(variables.teamClashes) == 0
      messageExpression: >-
        'gpuslice: spec.teams: ' + variables.teamClashes[0][0] + '. Keep it in one team, or give the teams different pools'
    - expression: size(variables.classClashes) == 0
      messageExpression: >-
        'gpuslice: spec.classes: ' + variables.classClashes[0][0] +
        '. Keep it in one class. To let it use another class too, list it under allowedNamespaces'
---
# Source: gpuslice/templates/guard-priority.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-priority
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: names-a-gpuslice-class
      expression: object.spec.?priorityClassName.orValue('') in ['gpuslice', 'gpuslice-holder', 'gpuslice-placeholder']
  validations:
    # A trial may run in any namespace. Whoever copies its label gets priority 0, and preempts nothing.
    - expression: >-
        request.namespace == "gpuslice" || object.spec.priorityClassName == 'gpuslice-placeholder'
        && object.metadata.?labels[?'gpuslice.dev/trial'].hasValue()
      reason: Forbidden
      messageExpression: >-
        'gpuslice: the PriorityClass ' + object.spec.priorityClassName + ' is only for the pods of gpuslice itself. ' +
        'Remove spec.priorityClassName, or name another class'
---
# Source: gpuslice/templates/guard-shares.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-shares
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Ignore # the CRD is optional
  paramKind: {apiVersion: gpuslice.dev/v1alpha1, kind: SharingPolicy}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: selects-nodes-and-asks-for-gpus
      expression: >-
        has(object.spec.nodeSelector) &&
        [object.spec.containers, object.spec.?initContainers.orValue([])].exists(containers,
        containers.exists(container, 'nvidia.com/gpu' in container.?resources.?limits.orValue({})))
    - name: is-not-gpuslices-own
      expression: >-
        object.metadata.?labels[?'app.kubernetes.io/name'].orValue('') != 'gpuslice'
  variables:
    - name: pools
      expression: >-
        dyn(params).?status.?inForce.?pools.orValue([]).filter(pool, pool.nodeSelector.all(key,
        key in object.spec.nodeSelector && object.spec.nodeSelector[key] == pool.nodeSelector[key]))
    - name: clients
      expression: "size(variables.pools) == 0 ? 0 : variables.pools[0].?clientsPerGpu.orValue(0)"
    - name: counts
      expression: >-
        (dyn(object).spec.containers + dyn(object).spec.?initContainers.orValue([])).map(container,
        container.?resources.?limits[?'nvidia.com/gpu'].orValue('0')).filter(count, count != '0')
  validations:
    - expression: >-
        object.metadata.?labels[?'gpuslice.dev/time-sliced'].hasValue()
        || variables.clients == 0 || size(variables.counts) == 0 || !(variables.counts.all(count, count == '1')
        || variables.clients == 1 && size(variables.pools[0].?clientsByModel.orValue({})) == 0)
      reason: Forbidden
      messageExpression: >-
        'gpuslice: this pod should get a share of the pool ' + variables.pools[0].name +
        ', but the gpuslice webhook did not answer. Try again, or ask an admin to run gpuslice doctor'
---
# Source: gpuslice/templates/holders.yaml
# This namespace allows privileged pods, so the extender's right to create pods there is narrowed to pause pods,
# and its right to patch them to metadata. kube-scheduler writes pods/status, which cannot change a spec.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuslice-extender
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods]}
  matchConditions:
    - name: by-the-extender
      expression: request.userInfo.username == 'system:serviceaccount:gpuslice:gpuslice-extender'
  variables:
    - {name: isUpdate, expression: request.operation == 'UPDATE'}
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    # Pods are judged after mutating webhooks, which may pin a digest, drop the tag for it, or add an emptyDir.
    - name: otherImages
      expression: >-
        variables.containers.map(container, container.image).filter(image, image != "registry.k8s.io/pause:3.10"
        && !(image.contains('@') && image.split('@')[0] in ["registry.k8s.io/pause","registry.k8s.io/pause:3.10"]))
  validations:
    - reason: Forbidden
      message: "gpuslice: the extender may change only a pod's metadata, and set the deadline of its class"
      expression: >-
        !variables.isUpdate || object.spec == oldObject.spec
        || string(object.spec.?activeDeadlineSeconds.orValue(0)) == oldObject.metadata.?annotations[?'gpuslice.dev/max-run-seconds'].orValue('')
        && [[dyn(object.spec), dyn(oldObject.spec)], [dyn(oldObject.spec), dyn(object.spec)]].all(pair,
        pair[0].all(key, key == 'activeDeadlineSeconds' || key in pair[1] && pair[0][key] == pair[1][key]))
    - reason: Forbidden
      messageExpression: >-
        'gpuslice: the extender may create only unprivileged pause pods, and ' + variables.otherImages[0]
        + ' is not the pauseImage of the chart. If a webhook rewrote it, set pauseImage to that.'
        + ' If one added it, exempt this namespace'
      expression: variables.isUpdate || size(variables.otherImages) == 0
    - reason: Forbidden
      message: >-
        gpuslice: the extender may create only unprivileged pause pods, with no command, host access or volume
        but an emptyDir. If a webhook added one, exempt this namespace
      expression: >-
        variables.isUpdate || object.spec.?volumes.orValue([]).all(volume, has(volume.emptyDir))
        && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false)
        && !object.spec.?hostNetwork.orValue(false)
        && variables.containers.all(container,
        !has(container.command) && !has(container.args) && !has(container.envFrom)
        && !container.?env.orValue([]).exists(variable, has(variable.valueFrom))
        && !container.?securityContext.?allowPrivilegeEscalation.orValue(true)
        && !container.?securityContext.?capabilities.?add.hasValue())
---
# Source: gpuslice/templates/guard-enforcer.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-enforcer
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gpuslice-enforcer
  validationActions: [Deny]
---
# Source: gpuslice/templates/guard-pods.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-pods
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gpuslice-pods
  validationActions: [Deny]
---
# Source: gpuslice/templates/guard-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-policy
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gpuslice-policy
  validationActions: [Deny]
---
# Source: gpuslice/templates/guard-priority.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-priority
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gpuslice-priority
  validationActions: [Deny]
---
# Source: gpuslice/templates/guard-shares.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-shares
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gpuslice-shares
  paramRef: {name: default, parameterNotFoundAction: Allow}
  validationActions: [Deny]
---
# Source: gpuslice/templates/holders.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuslice-extender
  labels:
    app.kubernetes.io/name: gpuslice
    app.kubernetes.io/version: "0.2.0"
spec:
  policyName: gpuslice-extender
  validationActions: [Deny]
