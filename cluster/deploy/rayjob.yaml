# One sweep on Kubernetes, with KubeRay 1.6 or later. Replace REGISTRY and BUCKET, then:
#
#   kubectl create secret generic cbm-tune-s3 --from-env-file=aws.env    # the AWS_* settings
#   kubectl apply -f cluster/deploy/rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cbm-tune
spec:
  entrypoint: cbm-tune sweep data=s3://BUCKET/data out=s3://BUCKET/runs/first
  backoffLimit: 3 # Each new try resumes the run.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head runs the driver and no fits.
      template:
        spec:
          containers:
            - name: head
              image: &image REGISTRY/cbm-tune:0.1.0
              # From a secret, since a job's own variables show on its page in the dashboard.
              envFrom: &storage
                - secretRef: {name: cbm-tune-s3}
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: *image
                envFrom: *storage
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
