# Alert rules for Prometheus. They expect the jobs `pqd-agent` and `pqd-coordinator`; docs/reference/api.md has the scrape
# configuration and every metric.
groups:
  - name: pqd-site
    rules:
      - alert: PqdAgentDown
        expr: up{job="pqd-agent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer. Check its service and the token."
      - alert: PqdSourceSilent
        expr: pqd_source_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No samples reach {{ $labels.instance }}. Run pqd-agent doctor."
      - alert: PqdNotStoring
        expr: pqd_storing == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot store events. Free some disk space."
      - alert: PqdOutsideItic
        # Not increase(): the count falls by one when an event changes kind, which it would take for a restart.
        expr: pqd_events_outside_itic_total > pqd_events_outside_itic_total offset 10m unless pqd_silenced == 1
        labels: {severity: warning}
        annotations:
          summary: "The voltage at {{ $labels.instance }} left the ITIC curve: {{ $labels.kind }}."
      - alert: PqdLastingEvent
        expr: pqd_events_open{kind!="gap"} > 0 unless pqd_silenced == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Five minutes of {{ $labels.kind }} at {{ $labels.instance }}."
      - alert: PqdAlarmsWaiting
        expr: pqd_alarm_broker_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot send its alarms. Run pqd-agent doctor."
      - alert: PqdNotLearning
        expr: pqd_federation_up == 0 or pqd_learning_paused == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes no part in rounds. pqd-agent status says why."

  - name: pqd-fleet
    rules:
      - alert: PqdCoordinatorDown
        expr: up{job="pqd-coordinator"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator does not answer. Check its service and the token."
      - alert: PqdBrokerDown
        expr: pqd_broker_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator cannot reach its broker. pqd-coordinator status says why."
      - alert: PqdRoundsPaused
        expr: pqd_rounds_paused == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The coordinator cannot store rounds. Free some disk space."
      - alert: PqdSiteAccused
        expr: pqd_site_accused_rounds > 0
        labels: {severity: critical}
        annotations:
          summary: "Site {{ $labels.site }} is accused of poisoning. Read why on the fleet's page."
      - alert: PqdRoundsStalled
        expr: pqd_coordinator_state{state="stalled"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Too few sites answer. Bring them back, or revoke those that are gone for good."
      - alert: PqdModelsRefused
        expr: pqd_rounds_refused_in_a_row >= 3
        labels: {severity: warning}
        annotations:
          summary: "The last {{ $value }} rounds published nothing. The fleet's page says why."
      - alert: PqdSiteOffline
        expr: pqd_site_online == 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Site {{ $labels.site }} has been offline for an hour."
