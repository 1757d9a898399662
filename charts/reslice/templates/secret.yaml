{{- if not .Values.channel.existingSecret }}
{{- /* Running pods trust this CA and share keys derived from peer.key, so both outlive upgrades and reinstalls. */}}
{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "reslice.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "reslice.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  {{- if $existing }}
  {{- toYaml $existing.data | nindent 2 }}
  {{- else }}
  {{- $ca := genCA "reslice-ca" 3650 }}
  {{- $hosts := list (include "reslice.host" .) (urlParse .Values.channel.url).hostname | compact | uniq }}
  {{- /* After a restart every pod shakes hands at once, which costs the operator far less with ECDSA than with RSA. */}}
  {{- $certificate := genSignedCertWithKey "reslice" .Values.channel.extraIPs $hosts 3650 $ca (genPrivateKey "ecdsa") }}
  ca.crt: {{ $ca.Cert | b64enc }}
  tls.crt: {{ $certificate.Cert | b64enc }}
  tls.key: {{ $certificate.Key | b64enc }}
  peer.key: {{ randAlphaNum 64 | b64enc }}
  {{- end }}
{{- end }}
