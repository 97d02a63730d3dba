global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: embserve
    static_configs:
      - targets: ["embserve:8000"]
    # A server with an API key wants it here too:
    # authorization: {credentials_file: /run/secrets/embserve-api-key}
