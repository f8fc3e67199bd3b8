<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="rdma-gpu-bench" tests="{{ cases.len() + not_checked.len() }}" failures="{{ failures }}" errors="{{ errors }}">
<testsuite name="accept" tests="{{ cases.len() + not_checked.len() }}" failures="{{ failures }}" errors="{{ errors }}" skipped="{{ not_checked.len() }}">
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
{% for item in not_checked -%}
<testcase classname="not checked" name="{{ item.what }}"><skipped message="{{ self::omission(item) }}"/></testcase>
{% endfor -%}
</testsuite>
</testsuites>

