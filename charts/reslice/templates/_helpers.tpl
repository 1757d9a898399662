{{- define "reslice.name" -}}
{{ ternary .Release.Name (printf "%s-reslice" .Release.Name) (contains "reslice" .Release.Name) | trunc 50 | trimSuffix "-" }}
{{- end }}

{{- define "reslice.selector" -}}
app.kubernetes.io/name: reslice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "reslice.labels" -}}
{{ include "reslice.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "reslice.metadata" -}}
name: {{ include "reslice.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "reslice.labels" . | nindent 2 }}
{{- end }}

{{- define "reslice.host" -}}
{{ include "reslice.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}
