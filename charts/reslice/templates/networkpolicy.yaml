{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "reslice.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "reslice.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: channel}]
      from:
        - podSelector:
            matchExpressions: [{key: reslice.dev/job, operator: Exists}]
          {{- if .Values.watchNamespace }}
          namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ .Values.watchNamespace | quote }}}}
          {{- else }}
          namespaceSelector: {}
          {{- end }}
        {{- range .Values.networkPolicy.nodeCIDRs }}
        - ipBlock: {cidr: {{ . | quote }}}
        {{- end }}
    - ports: [{port: metrics}]
{{- end }}
