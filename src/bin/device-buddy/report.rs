//! A replay's results, as a table or as JSON lines.

use crate::{
    args::{GrowthName, ReplayArgs, name_of},
    failure::printable,
};
use bytesize::ByteSize;
use device_buddy::trace::{Modelled, Report};
use std::{
    io::{self, Write},
    path::Path,
};

const HEADINGS: [&str; 7] = [
    "allocations",
    "peak live",
    "peak reserved",
    "efficiency",
    "backend calls",
    "ns/op",
    "least limit",
];

const MODEL_NAME_WIDTH: usize = 27;

pub struct Row<'a> {
    pub trace: &'a Path,
    pub growth: GrowthName,
    pub report: Report,
    pub min_limit: Option<usize>,
}

/// Prints each row as soon as it is known.
pub struct Printer<'a> {
    args: &'a ReplayArgs,
    name_width: usize,
    has_heading: bool,
}

impl<'a> Printer<'a> {
    pub fn new(args: &'a ReplayArgs) -> Self {
        let widths = args.traces.iter().map(|trace| printable(trace).chars().count());
        Self { args, name_width: widths.fold(MODEL_NAME_WIDTH, usize::max), has_heading: false }
    }

    pub fn print(&mut self, row: &Row<'_>) -> io::Result<()> {
        let (report, out) = (&row.report, &mut io::stdout().lock());
        let (backend, growth) = (name_of(self.args.backend), name_of(row.growth));
        if self.args.json {
            let mut object = serde_json::json!({
                "trace": row.trace.to_string_lossy(),
                "backend": backend,
                "growth": growth,
                "verified": self.args.verify,
                "planned": self.args.planned,
                "allocations": report.allocations,
                "peak_live_bytes": report.peak_live_bytes,
                "peak_reserved_bytes": report.peak_reserved_bytes,
                "efficiency": report.efficiency(),
                "backend_calls": report.backend_calls,
                "ns_per_op": report.ns_per_op(),
                "lower_bound_bytes": report.peak_live_bytes,
                "models": Vec::from_iter(report.models.iter().map(|model| serde_json::json!({
                    "name": model.policy.name(),
                    "peak_reserved_bytes": model.peak_reserved_bytes,
                    "failed_at_line": model.failed_at_line,
                }))),
            });
            if let Some(planning) = report.planning {
                object["planning_seconds"] = planning.as_secs_f64().into();
            }
            if let Some(limit) = row.min_limit {
                object["min_limit_bytes"] = limit.into();
            }
            return writeln!(out, "{object}");
        }

        if !std::mem::replace(&mut self.has_heading, true) {
            let verified = if self.args.verify { ", verified" } else { "" };
            let planned = if self.args.planned { ", planned" } else { "" };
            writeln!(
                out,
                "backend {backend}, growth {growth}{planned}{verified}; peak live is the lower bound"
            )?;
            self.print_line(out, "trace", HEADINGS)?;
        }

        let cells = [
            report.allocations.to_string(),
            size(report.peak_live_bytes),
            size(report.peak_reserved_bytes),
            format!("{:.1}%", 100.0 * report.efficiency()),
            report.backend_calls.to_string(),
            format!("{:.0}", report.ns_per_op()),
            size(row.min_limit.unwrap_or(0)),
        ];
        self.print_line(out, &printable(row.trace), cells.each_ref().map(String::as_str))?;
        report.models.iter().try_for_each(|model| self.print_model(out, report, model))
    }

    fn print_model(
        &self,
        out: &mut impl Write,
        report: &Report,
        model: &Modelled,
    ) -> io::Result<()> {
        let name = format!("  model: {}", model.policy.name());
        if let Some(line) = model.failed_at_line {
            return writeln!(
                out,
                "{name:width$}  runs out of memory at line {line}",
                width = self.name_width
            );
        }
        let efficiency =
            report.peak_live_bytes.max(1) as f64 / model.peak_reserved_bytes.max(1) as f64;
        let (reserved, efficiency) =
            (size(model.peak_reserved_bytes), format!("{:.1}%", 100.0 * efficiency));
        self.print_line(out, &name, ["", "", &reserved, &efficiency, "", "", ""])
    }

    fn print_line(&self, out: &mut impl Write, name: &str, cells: [&str; 7]) -> io::Result<()> {
        write!(out, "{name:width$}", width = self.name_width)?;
        let columns = HEADINGS.len() - usize::from(!self.args.min_limit);
        let columns =
            columns.min(cells.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1));
        for (cell, heading) in cells.into_iter().zip(HEADINGS).take(columns) {
            write!(out, "  {cell:>width$}", width = heading.len().max(10))?;
        }
        writeln!(out)
    }
}

pub fn size(bytes: usize) -> String {
    format!("{:.2}", ByteSize(bytes as u64).display().iec())
}
