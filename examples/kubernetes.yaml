# One server for each Trainium2 chip, behind a Service. docs/deployment.md says what the cluster needs first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: qwen25-omni
spec:
  replicas: 1
  progressDeadlineSeconds: 3600 # pulling the image, and then the startup probe's time
  strategy:
    rollingUpdate:
      # A new pod needs a free chip, so an old one stops first. With a spare chip, swap the two numbers.
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app: qwen25-omni
  template:
    metadata:
      labels:
        app: qwen25-omni
    spec:
      # Or else the Service below would set QWEN25_OMNI_PORT to a tcp:// address.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 125 # the pause before the stop, the drain, and 30 s to close
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: node.kubernetes.io/instance-type
                    operator: In
                    values: [trn2.3xlarge, trn2.48xlarge]
      tolerations:
        - key: aws.amazon.com/neuron
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          image: REGISTRY/qwen25-omni:TAG
          ports:
            - name: http
              containerPort: 8080
          env:
            - name: QWEN25_OMNI_API_KEY
              valueFrom:
                secretKeyRef:
                  name: qwen25-omni
                  key: api-key
            - name: QWEN25_OMNI_SERVED_MODEL_NAME
              value: Qwen/Qwen2.5-Omni-7B
            - name: QWEN25_OMNI_DRAIN_SECONDS
              value: "90"
            - name: QWEN25_OMNI_LOG_FORMAT
              value: json
            # PyTorch would start a thread for each core of the node, whatever the pod's share.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          resources:
            # A chip comes with 12 vCPUs and 128 GiB. The rest is for the node.
            requests:
              cpu: "10"
              memory: 96Gi
            limits:
              aws.amazon.com/neuron: "1" # whole chips: 2 for a build with --tp 8
              memory: 96Gi
          startupProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            periodSeconds: 5
            failureThreshold: 2
          # /health fails throughout a drain, so this waits longer than the grace period.
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 14
          lifecycle:
            # A stopping server refuses new requests, so the Service gets time to stop sending them.
            preStop:
              sleep: { seconds: 5 }
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - { name: model, mountPath: /opt/ml/model, readOnly: true }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: model # holds compiled/ and weights/
          persistentVolumeClaim: { claimName: qwen25-omni-model, readOnly: true }
        - name: shared-memory # for AWS's runtime, since a container gets only 64 MiB
          emptyDir: { medium: Memory, sizeLimit: 4Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: qwen25-omni
spec:
  selector:
    app: qwen25-omni
  ports:
    - name: http
      port: 80
      targetPort: http
