//! Cores, and what processes use of CPU and memory, as Linux reports it.

use std::{
    fs,
    path::PathBuf,
    process::Stdio,
    sync::LazyLock,
    time::{Duration, Instant},
};

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::Pid,
};
use tokio::process::Command;
use weir_tests::{Process, tools};

const THIS_THREAD: Pid = Pid::from_raw(0);
const MICROS_PER_TICK: f64 = 10_000.0;

static CORES: LazyLock<Vec<usize>> = LazyLock::new(|| {
    let allowed = sched_getaffinity(THIS_THREAD).unwrap();
    (0..CpuSet::count()).filter(|&core| allowed.is_set(core).unwrap()).take(2).collect()
});

pub enum Cores {
    Envoy,
    Rest,
    Both,
}

pub fn prepare() {
    assert_eq!(CORES.len(), 2, "the benchmark needs two cores");
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

/// Holds for this thread, and for each process that it starts from now on.
pub fn run_on(cores: Cores) {
    let chosen = match cores {
        Cores::Envoy => &CORES[..1],
        Cores::Rest => &CORES[1..],
        Cores::Both => &CORES[..],
    };
    let mut set = CpuSet::new();
    chosen.iter().for_each(|&core| set.set(core).unwrap());
    sched_setaffinity(THIS_THREAD, &set).unwrap();
}

pub fn native_program() -> PathBuf {
    tools::built("release/weir-bench-native")
}

pub fn wasm_module() -> PathBuf {
    tools::built("wasm32-unknown-unknown/wasm/weir_bench_wasm.wasm")
}

/// User and system time so far, with that of its children, living or ended.
pub fn cpu_micros(process: &Process) -> f64 {
    let ticks = |id: u32| {
        let stat = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
        let times = stat.rsplit(") ").next()?.split(' ').skip(11).take(4);
        times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>()
    };
    process.ids().into_iter().filter_map(ticks).sum::<f64>() * MICROS_PER_TICK
}

fn peak_memory_bytes(id: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? * 1024.0)
}

/// What a command that must succeed prints.
pub async fn output_of(command: &mut Command) -> String {
    let output = command.kill_on_drop(true).output().await.unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub struct Cost {
    pub seconds: f64,
    pub peak_bytes: f64,
}

/// Runs a command that must succeed, and drops its output.
pub async fn cost_of(command: &mut Command) -> Cost {
    let began = Instant::now();
    let mut child = command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    let (id, mut peak_bytes) = (child.id().unwrap(), 0.0);
    loop {
        if let Ok(status) = tokio::time::timeout(Duration::from_millis(2), child.wait()).await {
            assert!(status.unwrap().success(), "{command:?} failed");
            return Cost { seconds: began.elapsed().as_secs_f64(), peak_bytes };
        }
        peak_bytes = peak_memory_bytes(id).unwrap_or(peak_bytes);
    }
}
