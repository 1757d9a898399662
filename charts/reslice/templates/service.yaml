apiVersion: v1
kind: Service
metadata:
  {{- include "reslice.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "reslice.selector" . | nindent 4 }}
  ports:
    - {name: channel, port: 8443, targetPort: channel}
    - {name: metrics, port: 8080, targetPort: metrics}
