//! A verdict as one JSON object.

use crate::{
    args::{ReplayArgs, name_of},
    verdict::{DeviceRun, Verdict},
};
use device_buddy::trace::{Holder, Modelled, Request};
use serde_json::{Value, json};

pub fn object(verdict: &Verdict<'_>, args: &ReplayArgs) -> Value {
    let run @ DeviceRun { report, .. } = verdict.run();
    let models = report.models.iter().filter(|_| report.has_history);
    let mut object = device(run);
    let rest = [
        ("trace", json!(verdict.trace.to_string_lossy())),
        ("backend", json!(name_of(args.backend))),
        ("growth", json!(verdict.growth_name())),
        ("verified", json!(args.verify)),
        ("planned", json!(args.planned)),
        ("limit_bytes", json!(verdict.limit)),
        ("backend_calls", json!(report.backend_calls)),
        ("ns_per_op", json!(run.peak_reserved_bytes().map(|_| report.ns_per_op()))),
        ("models", models.map(model).collect()),
        ("torch_settings", json!(verdict.torch_settings())),
        ("holders", report.holders.iter().map(holder).collect()),
        ("devices", verdict.devices.iter().map(device).collect()),
        ("warnings", json!(verdict.warnings)),
    ];
    let optional = [
        ("planning_seconds", report.planning.map(|it| json!(it.as_secs_f64()))),
        (
            "min_limit_bytes",
            (args.min_limit || verdict.min_limit.is_some()).then(|| json!(verdict.min_limit)),
        ),
    ];
    for (key, value) in
        rest.into_iter().chain(optional.into_iter().filter_map(|(key, it)| Some((key, it?))))
    {
        object[key] = value;
    }
    object
}

fn device(run: &DeviceRun) -> Value {
    let DeviceRun { device, recorded, report } = run;
    json!({
        "device": device,
        "fits": run.fits(),
        "has_history": report.has_history,
        "allocations": report.allocations,
        "peak_live_bytes": report.peak_live_bytes,
        "lower_bound_bytes": report.lower_bound_bytes,
        "peak_reserved_bytes": run.peak_reserved_bytes(),
        "efficiency": run.efficiency(run.peak_reserved_bytes()),
        "recorded": recorded.peak_reserved_bytes.map(|bytes| json!({
            "name": recorded.name(),
            "peak_reserved_bytes": bytes,
        })),
        "refused_request": report.refusal.as_ref().map(|it| request(&it.request)),
        "final_failure": report.final_failure.as_ref().map(request),
        "survived_failure": report.survived_failure.as_ref().map(request),
    })
}

fn model(model: &Modelled) -> Value {
    json!({
        "name": model.policy.name(),
        "peak_reserved_bytes": model.peak_reserved_bytes,
        "failed_at_line": model.failed_at_line,
    })
}

fn request(Request { line, size, origin, site, .. }: &Request) -> Value {
    json!({ "line": line, "bytes": size, "origin": origin.as_deref(), "site": site.as_deref() })
}

fn holder(Holder { origin, site, buffers, bytes, .. }: &Holder) -> Value {
    json!({ "origin": origin.as_deref(), "site": site.as_deref(), "buffers": buffers, "bytes": bytes })
}
