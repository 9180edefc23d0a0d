{{- if ne (toString .Values.flowSchemas) "false" }}
{{- /*
By default all of a service account's calls wait in the same queues, so a burst of binds could cost the leader
its Lease. These give renewals the levels that Kubernetes keeps for its own leaders and nodes.
An enforcer lists its own Lease when a renewal meets a conflict.
*/}}
{{- $levels := dict "enforcer" "node-high" }}
{{- if ne .Values.arrangement "enforcer-only" }}{{ $_ := set $levels "extender" "leader-election" }}{{ end }}
{{- range $component, $level := $levels }}
---
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
{{ include "gpuslice.clusterMetadata" (list $ (printf "gpuslice-%s-leases" $component) $component) }}
spec:
  priorityLevelConfiguration: {name: {{ $level }}}
  matchingPrecedence: 1000
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: gpuslice-{{ $component }}, namespace: {{ $.Release.Namespace | quote }}}
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          namespaces: [{{ $.Release.Namespace | quote }}]
          verbs: [get, create, update, patch{{ if eq $component "enforcer" }}, list{{ end }}]
{{- end }}
{{- end }}
