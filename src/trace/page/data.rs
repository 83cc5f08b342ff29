//! The figures that the page embeds. `assets/data.js` describes and reads them.

use super::{
    Timeline, addresses,
    curves::Series,
    labels::{Labels, MAX_LABEL_BYTES, shorten},
    peak::{Group, Kind},
    sample::Life,
};
use serde_json::{Value, json};

pub const MAX_PEAK_GROUPS: usize = 200;
const MAX_NOTE_BYTES: usize = 4000;

const NO_LABEL: i64 = -1;
const LABEL_LEFT_OUT: i64 = -2;

pub fn collect(timeline: &Timeline, title: &str, note: Option<&str>) -> Value {
    let Timeline { events, curves, peak, .. } = timeline;
    let (mut sample, mut census) = (timeline.sample.clone(), timeline.census.clone());
    for block in timeline.live_blocks() {
        sample.offer(block, *events);
        census.count(block, *events);
    }
    let (offered, offered_area) = (sample.offered, sample.offered_area);
    let mut lives = sample.into_lives();
    let drawn_area: u128 = lives.iter().map(Life::area).sum();

    let groups = peak.groups(timeline.live_blocks());
    let (listed, rest) = groups.split_at(groups.len().min(MAX_PEAK_GROUPS));

    let mut labels = Labels::default();
    for group in listed {
        if let Kind::Origin(origin) = group.kind {
            labels.add(origin);
        }
    }
    lives.iter().filter_map(|life| life.block.origin.as_ref()).for_each(|text| labels.add(text));

    json!({
        "title": shorten(title, MAX_LABEL_BYTES),
        "note": note.map(|note| shorten(note, MAX_NOTE_BYTES)),
        "events": events,
        "eventsPerPoint": curves.events_per_point(),
        "live": curves.live,
        "series": Value::from_iter(curves.series.iter().map(series)),
        "labels": labels.texts,
        "peak": {
            "event": peak.event,
            "bytes": peak.bytes,
            "groups": Value::from_iter(listed.iter().map(|listed| group(listed, &labels))),
            "rest": {
                "groups": rest.len(),
                "blocks": rest.iter().map(|group| group.blocks).sum::<u64>(),
                "bytes": rest.iter().map(|group| group.bytes).sum::<u64>(),
            },
        },
        "map": {
            "leftOut": offered - lives.len() as u64,
            "drawnShare": drawn_area as f64 / offered_area.max(1) as f64,
            "ranges": Value::from_iter(
                addresses::ranges(&mut lives).iter().map(|lives| range(lives, &labels))
            ),
        },
        "census": Vec::from_iter(census.cells()),
    })
}

fn series(series: &Series) -> Value {
    // Reserved bytes seldom change, so most of these are a single digit.
    let before = [0].into_iter().chain(series.points.iter().copied());
    let steps = series.points.iter().zip(before).map(|(now, was)| now.wrapping_sub(was) as i64);
    json!({ "name": series.name, "steps": Vec::from_iter(steps), "failedAt": series.failed_at })
}

fn group(group: &Group<'_>, labels: &Labels) -> Value {
    let (origin, size) = match group.kind {
        Kind::Origin(origin) => (Some(origin), None),
        Kind::Size(size) => (None, Some(size)),
    };
    let label = label_number(origin, labels);
    json!({ "label": label, "size": size, "blocks": group.blocks, "bytes": group.bytes })
}

/// The base is text, because JavaScript's numbers cannot hold every address.
fn range(lives: &[Life], labels: &Labels) -> Value {
    let base = lives[0].block.address;
    let fields = lives.iter().flat_map(|Life { block, end }| {
        let label = label_number(block.origin.as_deref(), labels);
        let numbers = [block.born, end - block.born, block.address - base, block.size];
        numbers.map(Value::from).into_iter().chain([label.into()])
    });
    json!([format!("{base:x}"), Value::from_iter(fields)])
}

fn label_number(origin: Option<&str>, labels: &Labels) -> i64 {
    origin.map_or(NO_LABEL, |text| labels.number(text).map_or(LABEL_LEFT_OUT, |at| at as i64))
}
