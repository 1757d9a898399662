{{- /* `lookup` finds nothing without a cluster, so `helm template` is not held to this check. */}}
{{- if and (lookup "v1" "Namespace" "" "kube-system") (not (.Capabilities.APIVersions.Has "jobset.x-k8s.io/v1alpha2")) }}
{{- fail "JobSet is not installed in this cluster. Install it first: https://jobset.sigs.k8s.io/docs/installation/" }}
{{- end }}
{{- /* A template, not crds/, because Helm never upgrades what is in crds/. */}}
{{- if .Values.installCRD }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
