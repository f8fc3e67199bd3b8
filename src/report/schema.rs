//! The JSON Schema of every kind of result, made from the types.

use cluster::collective::result::CollectiveResult;
use cluster::forecast::Forecast;
use cluster::traffic::result::TrafficResult;
use engine::doctor::Diagnosis;
use engine::doctor::inventory::Inventory;
use engine::measure::comparison::Comparison;
use engine::measure::copy::CopyResult;
use engine::measure::result::RunResult;
use judge::verdict::{Acceptance, NodeCheck};
use judge::watch::WatchResult;
use schemars::SchemaGenerator;
use serde_json::{Value, json};

use super::Report;
use super::json::{Head, SCHEMA};

fn kind<R: Report>(generator: &mut SchemaGenerator) -> Value {
    let head = json!({"properties": {"schema": {"const": SCHEMA}, "kind": {"const": R::KIND}}});
    json!({"allOf": [generator.subschema_for::<Head>(), head, generator.subschema_for::<R>()]})
}

pub fn write() -> String {
    let generator = &mut SchemaGenerator::default();
    let kinds = [
        kind::<RunResult>,
        kind::<Inventory>,
        kind::<CopyResult>,
        kind::<Diagnosis>,
        kind::<Acceptance>,
        kind::<NodeCheck>,
        kind::<Forecast>,
        kind::<TrafficResult>,
        kind::<CollectiveResult>,
        kind::<WatchResult>,
        kind::<Comparison>,
    ];
    let kinds = kinds.map(|kind| kind(generator));
    let schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A result of rdma-gpu-bench",
        "oneOf": kinds,
        "$defs": generator.take_definitions(true),
    });
    format!("{schema:#}\n")
}
