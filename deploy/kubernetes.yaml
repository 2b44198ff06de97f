# One server on one GPU. It has been validated and linted, but never applied to a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen3-8b
spec:
  replicas: 1
  selector:
    matchLabels:
      app: qwen3-8b
  template:
    metadata:
      labels:
        app: qwen3-8b
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      terminationGracePeriodSeconds: 90 # more than the pause and --shutdown-timeout together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: vllm-triton-platform:qwen3-8b
          args: [Qwen/Qwen3-8B, --max-model-len, "8192", --shutdown-timeout, "60"]
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              memory: 32Gi
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          startupProbe: # 15 minutes, for fetching the weights
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop: # so that the Service stops sending requests first
              exec:
                command: [sleep, "10"]
          volumeMounts:
            - name: weights
              mountPath: /home/vllm/.cache/huggingface
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: weights # A persistent volume saves fetching them for each new pod.
          emptyDir: {}
        - name: shared-memory # for the messages between ranks
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: qwen3-8b
spec:
  selector:
    app: qwen3-8b
  ports:
    - name: http
      port: 8000
      targetPort: http
