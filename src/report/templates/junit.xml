<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="rdma-gpu-bench" tests="{{ cases.len() }}" failures="{{ failures }}" errors="{{ errors }}">
<testsuite name="accept" tests="{{ cases.len() }}" failures="{{ failures }}" errors="{{ errors }}">
{% for case in cases -%}
<testcase classname="{{ case.class }}" name="{{ case.name }}">
{%- if let Some((kind, message)) = case.trouble -%}
{% match case.status -%}
{% when Grade::Fail %}<failure type="{{ kind }}" message="{{ message }}"/>
{%- when Grade::Untested %}<error type="{{ kind }}" message="{{ message }}"/>
{%- when Grade::Warn | Grade::Pass %}<system-out>warning, {{ kind }}: {{ message }}</system-out>
{%- endmatch -%}
{% endif -%}
</testcase>
{% endfor -%}
</testsuite>
</testsuites>

