# serve run examples/ray_serve.yaml
# With KubeRay, this is a RayService's serveConfigV2. Every node needs the package, and both folders:
# the compiled one and its checkpoint.
http_options:
  host: 127.0.0.1 # 0.0.0.0 to serve other machines, which needs a key or `allow_anonymous: true`
  port: 8000
applications:
  - name: qwen25-omni
    import_path: qwen25_omni_neuron.serving.replicas.application:build
    args:
      compiled: /models/omni
      replicas: auto # one for each chip that the cluster has now, or a number
      host: 127.0.0.1 # as above
      max_queue: 64 # for each replica
      # The key is `api_key` here, or QWEN25_OMNI_API_KEY in the head node's environment.
