<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="rdma-gpu-bench" tests="{{ cases.len() }}" failures="{{ counts[0] }}" errors="{{ counts[1] }}">
<testsuite name="{{ name }}" tests="{{ cases.len() }}" failures="{{ counts[0] }}" errors="{{ counts[1] }}" skipped="{{ counts[2] }}">
{% for case in cases -%}
<testcase classname="{{ case.class }}" name="{{ case.name }}">
{%- if let Some((kind, message)) = case.trouble -%}
{% match case.outcome -%}
{% when Outcome::Failure %}<failure type="{{ kind }}" message="{{ message }}"/>
{%- when Outcome::Error %}<error type="{{ kind }}" message="{{ message }}"/>
{%- when Outcome::Skipped %}<skipped message="{{ message }}"/>
{%- when Outcome::Passed %}<system-out>{{ kind }}: {{ message }}</system-out>
{%- endmatch -%}
{% endif -%}
</testcase>
{% endfor -%}
</testsuite>
</testsuites>

