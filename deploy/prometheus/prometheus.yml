global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: embserve
    static_configs:
      - targets: ["embserve:8000"]
    # If the server has an API key, start.sh adds `authorization` here.
