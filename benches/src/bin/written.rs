//! Host memory that is written: the traces through a pool and through general allocators, for time and resident bytes.
//!
//! Each contestant runs in a process of its own, since settings and the peak of resident bytes are the process's.

use device_buddy::{Pool, backend::Host};
use device_buddy_benches::{
    Outcome,
    subjects::{Global, Subject},
    workload::{Step, Workload},
};
use std::{alloc::System, env, fs, hint::black_box, process::Command, time::Instant};

/// Each trace is scaled down to this peak, which is still well above the processor's caches.
const PEAK: usize = 256 << 20;
const ROUNDS: usize = 2;
/// Holds a contestant's number and a trace's in a child.
const CHILD: &str = "WRITTEN_CHILD";

/// Each contestant's name, and a variable that its process gets.
const CONTESTANTS: [(&str, Option<(&str, &str)>); 5] = [
    ("Pool on Host", None),
    ("mimalloc", None),
    ("glibc", None),
    ("glibc, huge pages, no trimming", Some(("GLIBC_TUNABLES", TUNED))),
    ("jemalloc", Some(("LD_PRELOAD", "libjemalloc.so.2"))),
];
const TUNED: &str =
    "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0xffffffffff";

fn main() -> Outcome {
    let workloads = Workload::from_arguments()?;
    if let Some((contestant, workload)) =
        env::var(CHILD).ok().as_deref().and_then(|it| it.split_once(' '))
    {
        return run_child(
            CONTESTANTS[contestant.parse::<usize>()?].0,
            &workloads[workload.parse::<usize>()?],
        );
    }

    println!(
        "Milliseconds for a first and a second pass, and peak resident MiB. Each trace is scaled to {} MiB.",
        PEAK >> 20
    );
    let mut logs = [[0.0; 3]; CONTESTANTS.len()];
    for (index, workload) in workloads.iter().enumerate() {
        let mut best = [[f64::INFINITY; 3]; CONTESTANTS.len()];
        for contestant in (0..CONTESTANTS.len()).cycle().take(ROUNDS * CONTESTANTS.len()) {
            // In a virtual machine, huge pages cost several times as much unless the last process has just had them.
            spawn_child(0, index)?;
            let figures = spawn_child(contestant, index)?;
            best[contestant] = [0, 1, 2].map(|at| figures[at].min(best[contestant][at]));
        }
        println!("\n{}", workload.name);
        for (((name, _), figures), logs) in CONTESTANTS.iter().zip(best).zip(&mut logs) {
            println!("  {name:32} {:8.0} {:8.0} {:8.0}", figures[0], figures[1], figures[2]);
            *logs = [0, 1, 2].map(|at| logs[at] + (best[0][at] / figures[at]).ln());
        }
    }
    println!("\nOurs over theirs, as geometric means");
    for ((name, _), logs) in CONTESTANTS.iter().zip(logs).skip(1) {
        let [first, second, resident] = logs.map(|it| (it / workloads.len() as f64).exp());
        println!("  {name:32} {first:8.2} {second:8.2} {resident:8.2}");
    }
    Ok(())
}

fn spawn_child(contestant: usize, workload: usize) -> Outcome<[f64; 3]> {
    let mut child = Command::new(env::current_exe()?);
    child.args(env::args_os().skip(1)).envs(CONTESTANTS[contestant].1);
    let output = child.env(CHILD, format!("{contestant} {workload}")).output()?;
    let figures: Result<Vec<f64>, _> =
        String::from_utf8(output.stdout)?.split_whitespace().map(str::parse).collect();
    figures?.try_into().map_err(|_| String::from_utf8_lossy(&output.stderr).into())
}

fn run_child(name: &str, workload: &Workload) -> Outcome {
    if name == "jemalloc" && !fs::read_to_string("/proc/self/maps")?.contains("libjemalloc") {
        return Err("install jemalloc's shared library, such as Debian's libjemalloc2".into());
    }
    let scale = workload.peak().div_ceil(PEAK);
    let scaled = |&Step { slot, size }: &Step| Step { slot, size: size.div_ceil(scale) };
    let (steps, slots) = (Vec::from_iter(workload.steps.iter().map(scaled)), workload.slots);

    // This resets the peak, which reading the traces has raised.
    fs::write("/proc/self/clear_refs", "5")?;
    let before = resident_mib("VmRSS:")?;
    let [first, second] = match name {
        "Pool on Host" => passes(Pool::builder(Host::new()).build()?, &steps, slots, |it| {
            it.as_uninit_mut().as_mut_ptr().cast()
        }),
        "mimalloc" => passes(Global(mimalloc::MiMalloc), &steps, slots, |it| it.0.as_ptr()),
        _ => passes(Global(System), &steps, slots, |it| it.0.as_ptr()),
    };
    println!("{first} {second} {}", resident_mib("VmHWM:")? - before);
    Ok(())
}

/// The milliseconds of two passes, in which each block is written whole.
fn passes<S: Subject>(
    mut subject: S,
    steps: &[Step],
    slots: usize,
    start_of: fn(&mut S::Block) -> *mut u8,
) -> [f64; 2] {
    let mut slots = Vec::from_iter((0..slots).map(|_| None));
    [(); 2].map(|()| {
        let start = Instant::now();
        for &Step { slot, size } in steps {
            match slots[slot].take() {
                // SAFETY: the block came from this subject.
                Some(block) => unsafe { subject.free(block) },
                // SAFETY: the new block has `size` bytes, and nothing else uses them.
                None => unsafe {
                    black_box(start_of(slots[slot].insert(subject.alloc(size))))
                        .write_bytes(1, size)
                },
            }
        }
        start.elapsed().as_secs_f64() * 1e3
    })
}

fn resident_mib(name: &str) -> Outcome<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.lines().find_map(|line| line.strip_prefix(name)).ok_or("this needs Linux")?;
    Ok(kib.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
