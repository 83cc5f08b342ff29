//! `device-buddy plan`, run as a user runs it.

#[path = "../common/command.rs"]
mod command;
#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

use command::{Folder, Run};
use serde_json::json;
use std::fs::{self, File};

const BUFFERS: &str = "id,lower,upper,size\nweights,0,4,1024\nx,0,2,512\ny,2,4,256\n";
const PLANNED: &str =
    "id,lower,upper,size,offset\nweights,0,4,1024,0\nx,0,2,512,1024\ny,2,4,256,1024\n";

fn plan(folder: &Folder, input: impl AsRef<[u8]>, arguments: &str) -> Run {
    folder.write("in.csv", input);
    Run::of(&mut folder.subcommand("plan", &format!("in.csv {arguments}")))
}

#[test]
fn it_reports_as_text_or_json() {
    let folder = Folder::empty("plan-report");
    let text = plan(&folder, BUFFERS, "").stdout;
    assert!(text.starts_with("in.csv: proven best, after "), "{text}");
    assert!(
        text.ends_with(
            "3\nheight       1536 (1.50 KiB)\nlower bound  1536 (100.00% of the height)\n"
        )
    );

    let stdin = File::open(folder.0.join("in.csv")).unwrap();
    let arguments = "- --json --capacity 2KiB --timeout 1.5m";
    let object = Run::of(folder.subcommand("plan", arguments).stdin(stdin)).object();
    let keys = ["buffers", "height", "lower_bound", "optimal", "outcome"];
    assert_eq!(json!(keys.map(|key| &object[key])), json!([3, 1536, 1536, true, "meets_capacity"]));
    assert_eq!(plan(&folder, "id,lower,upper,size\n", "--json").object()["height"], 0);
}

#[test]
fn files_are_read_however_they_were_saved() {
    let folder = Folder::empty("plan-forms");
    let forms = [
        common::gzip(BUFFERS),
        format!("\u{feff}{}", BUFFERS.replace('\n', "\r\n")).into(),
        format!("My model\n\n{}\n;;;\n", BUFFERS.replace(',', " ; ")).into(),
        BUFFERS.replace(',', "\t").replace("512", "\"512\"").into(),
        PLANNED.into(),
        format!("\u{feff}{BUFFERS}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ];
    for form in forms {
        assert_eq!(plan(&folder, &form, "--json --output out.csv").object()["height"], 1536);
        assert_eq!(folder.read("out.csv"), PLANNED);
    }
    let headless = plan(&folder, BUFFERS.split_once('\n').unwrap().1, "--output bare.csv");
    assert!(headless.stderr.starts_with("warning: in.csv: there is no header"), "{headless:?}");
    assert_eq!(folder.read("bare.csv"), PLANNED);
    let cut = plan(&folder, format!("{BUFFERS}z,1"), "");
    assert!(cut.code == Some(0) && cut.stderr.contains("cut off at line 5"), "{cut:?}");
}

#[test]
fn other_columns_are_repeated_and_text_stays_text() {
    let folder = Folder::empty("plan-columns");
    let input = "Size;Note;ALIGNMENT;upper;lower;id\n9.0;a, \"b\";16;2;0;=1+A1\n4;;8;3;1;-7\n0;\"c\nd\";;4;3;é\n";
    plan(&folder, input, "--json --output out.csv").object();
    let expected = "Size,Note,ALIGNMENT,upper,lower,id,offset\n\
                    9.0,\"a, \"\"b\"\"\",16,2,0,'=1+A1,0\n4,,8,3,1,-7,16\n0,\"c\nd\",,4,3,é,0\n";
    assert_eq!(folder.read("out.csv"), expected);
}

#[test]
fn a_plan_that_does_not_fit_fails_and_leaves_the_output_alone() {
    let folder = Folder::empty("plan-unfit");
    folder.write("out.csv", "mine");
    let run = plan(&folder, BUFFERS, "--json --capacity 1535 --output out.csv");
    assert_eq!((run.code, &run.objects()[0]["outcome"]), (Some(1), &json!("proven_impossible")));
    assert_eq!(run.stderr, "error: in.csv: no plan fits in 1535 bytes: at least 1536 are needed\n");

    let rows = (0..60).map(|at| format!("{at},0,1,{},{}\n", 8 * at + 1, 2 << (at % 3)));
    let hard = format!("id,lower,upper,size,alignment\n{}", rows.collect::<String>());
    let run = plan(&folder, &hard, "--json --capacity 14290 --timeout 0 --output out.csv");
    assert_eq!((run.code, &run.objects()[0]["outcome"]), (Some(1), &json!("time_is_up")));
    assert_eq!(plan(&folder, &hard, "--json --timeout 10ms").object()["optimal"], false);
    assert_eq!((&*folder.read("out.csv"), fs::read_dir(&folder.0).unwrap().count()), ("mine", 2));
}

#[test]
fn bad_input_is_named_with_its_line() {
    let folder = Folder::empty("plan-bad");
    folder.write("out.csv", "mine");
    for (row, message) in [
        ("a,3,2,8,1", "in.csv: line 2: upper is \"2\", but must be no less than lower"),
        ("a,-1,2,8,1", "line 2: lower is \"-1\""),
        ("a,0,2,1.024,1", "line 2: size is \"1.024\""),
        ("a,0,2,1,024,1", "line 2: the row has 6 values"),
        ("a,0,2,8,0", "line 2: alignment is \"0\""),
        ("a,0,2,18446744073709551615,1", "more than can be addressed"),
    ] {
        let input = format!("id,lower,upper,size,alignment\n{row}\n");
        plan(&folder, input, "--output out.csv").assert_fails(2, message);
    }
    for (rows, message) in [
        ("a,2,2,8,,,", "line 2: lower equals upper, so the buffer is never live; if upper"),
        ("a,2,2,8,,,", "--inclusive-upper"),
        ("a,0,9,8,1-2 7-Mar,,", "line 2: gaps is \"7-Mar\""),
        ("a,0,9,8,3-3,,", "line 2: gaps is \"3-3\""),
        ("a,0,9,8,,,\n\nb,0,9,8,3-5@0:9,,", "line 4: a gap is not within"),
        ("a,0,9,8,,x,", "line 2: hint is \"x\""),
        ("a,0,9,8,,,-2", "line 2: offset is \"-2\""),
        ("a,0,9,8,,,0\nb,8,9,8,,,7", "lines 2 and 3: the offsets overlap; --ignore-offsets"),
    ] {
        let input = format!("id,lower,upper,size,gaps,hint,offset\n{rows}\n");
        plan(&folder, input, "--output out.csv").assert_fails(2, message);
    }
    plan(&folder, "lower,upper,size,align,offset\n0,1,8,4,2\n", "")
        .assert_fails(2, "line 2: the offset is not a multiple");
    plan(&folder, "start,end,size\n0,18446744073709551615,1\n", "")
        .assert_fails(2, "line 2: end is");
    plan(&folder, "start,begin,end,size\n", "").assert_fails(2, "two columns named lower");
    plan(&folder, "id,size,from,to\na,8,0,9\n", "")
        .assert_fails(2, "columns lower, upper and size");
    let summed = format!("{BUFFERS}Total,2,10,1792\n");
    plan(&folder, summed, "").assert_fails(2, "line 5: size is \"1792\", but must be a buffer's");
    plan(&folder, "lower,upper,size,Size\n", "").assert_fails(2, "two columns named size");
    plan(&folder, BUFFERS, "--timeout soon").assert_fails(2, "a time such as");
    plan(&folder, BUFFERS, "--timeout=-1s").assert_fails(2, "a time such as");
    plan(&folder, BUFFERS, "--output missing/out.csv").assert_fails(2, "missing/out.csv");
    plan(&folder, BUFFERS, "--output ./in.csv").assert_fails(2, "would overwrite the input");
    assert_eq!([folder.read("in.csv"), folder.read("out.csv")], [BUFFERS, "mine"]);
}

#[test]
fn minimallocs_columns_are_understood() {
    let folder = Folder::empty("plan-minimalloc");
    for (input, flags, height) in [
        ("buffer,start,end,size\na,0,2,64\nb,2,2,64\n", "", 128),
        ("buffer_id,begin,end,size\na,0,1,64\nb,2,4,64\n", "--inclusive-upper", 64),
        ("lower,upper,size\n0,2,64\n2,2,64\n", "--inclusive-upper", 128),
        ("lower,upper,size,start,end\n0,2,64,x,y\n2,4,64,x,y\n", "", 64),
        ("lower,upper,size,gaps\n0,10,100,3-7\n3,7,100,\n", "", 100),
        ("lower,upper,size,gaps\n0,10,100,3-6\n3,7,100,\n", "", 200),
        ("start,end,size,gaps\n0,10,100,3-6\n3,6,100,\n", "", 100),
        ("lower,upper,size,gaps\n0,12,100,3-7 9-12@0:40\n5,7,100,\n9,12,70,\n", "", 110),
        ("lower,upper,size,hint\n0,2,8,64\n0,2,8,-1\n", "--capacity 99", 72),
        ("lower,upper,size,offset\n0,4,64,128\n0,4,64,\n", "", 192),
        ("lower,upper,size,offset\n0,4,64,128\n0,4,64,128\n", "--ignore-offsets", 128),
        ("lower,upper,size,offset\n0,4,64,0\n2,2,8,0\n", "", 64),
    ] {
        let object = plan(&folder, input, &format!("--json {flags}")).object();
        assert_eq!(object["height"], height, "{input}");
    }
    let fixed = "id,lower,upper,size,offset\nio,0,4,64,128\ntmp,0,4,64,0\n";
    assert_eq!(plan(&folder, fixed, "--json --output out.csv").object()["optimal"], true);
    assert_eq!(folder.read("out.csv"), fixed);
    let unfit = plan(&folder, fixed, "--capacity 128");
    assert!(unfit.code == Some(1) && unfit.stderr.contains("--ignore-offsets"), "{unfit:?}");
}

#[test]
#[cfg(unix)]
fn output_to_a_redirected_standard_stream_keeps_the_rest_of_its_file() {
    let folder = Folder::empty("plan-redirected");
    folder.write("in.csv", "lower,upper,size\n0,1,8\n");
    let start = "mine\nlower,upper,size,offset\n0,1,8,0\n";
    for name in ["/dev/stdout", "/dev/stderr"] {
        folder.write("all", "mine\n");
        let all = std::fs::File::options().append(true).open(folder.0.join("all")).unwrap();
        let mut command = folder.subcommand("plan", &format!("in.csv --output {name}"));
        let is_stdout = name == "/dev/stdout";
        let run = Run::of(if is_stdout { command.stdout(all) } else { command.stderr(all) });
        let all = folder.read("all");
        assert!(all.starts_with(start) && all.contains("height") == is_stdout, "{all} {run:?}");
    }
}
