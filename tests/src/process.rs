//! A child process that can be killed, frozen and restarted, and that ends with its owner.

use std::{
    cell::Cell,
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        Mutex,
        atomic::{AtomicU16, Ordering},
    },
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use crate::eventually;

thread_local! {
    /// While it is set, servers that this thread starts listen there, and not on loopback.
    pub static HOST_IP: Cell<Option<Ipv4Addr>> = const { Cell::new(None) };
}

/// A free port on a loopback address that only this process uses, so that no other test can take
/// it before the server binds it, or while that server restarts.
pub fn free_address() -> SocketAddr {
    static NEXT_PORT: AtomicU16 = AtomicU16::new(12_000);
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    let ip = HOST_IP.get().unwrap_or(Ipv4Addr::new(127, 64 + high % 64, middle, low));
    loop {
        let address = SocketAddr::from((ip, NEXT_PORT.fetch_add(1, Ordering::Relaxed)));
        if TcpListener::bind(address).is_ok() {
            return address;
        }
    }
}

pub struct Process {
    name: String,
    log: PathBuf,
    command: Mutex<Command>,
    child: Mutex<Option<Child>>,
}

impl Process {
    pub fn spawn(name: &str, mut command: Command, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file);
        // SAFETY: prctl is safe between fork and exec. It ends the child if the test is killed.
        #[expect(unsafe_code)]
        unsafe {
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
        }
        let process =
            Self { name: name.to_owned(), log, command: command.into(), child: None.into() };
        process.restart();
        process
    }

    /// Kills it if it runs, and starts it with the same arguments.
    pub fn restart(&self) {
        self.kill();
        let child = self.command.lock().unwrap().spawn();
        *self.child.lock().unwrap() =
            Some(child.unwrap_or_else(|error| panic!("{}: {error}", self.name)));
    }

    pub fn is_running(&self) -> bool {
        self.child.lock().unwrap().is_some()
    }

    pub fn id(&self) -> u32 {
        self.child.lock().unwrap().as_ref().expect("it is not running").id()
    }

    /// Its id and its children's: Postgres has one process for each connection.
    pub fn ids(&self) -> Vec<u32> {
        let id = self.id();
        let children =
            fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap_or_default();
        [id].into_iter().chain(children.split_whitespace().flat_map(str::parse::<u32>)).collect()
    }

    pub fn resident_bytes(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    }

    fn signal_all(&self, signal: Signal) {
        self.ids().into_iter().for_each(|id| _ = kill(Pid::from_raw(id as i32), signal));
    }

    /// SIGKILL, as in a crash.
    pub fn kill(&self) {
        if self.is_running() {
            // Stopped first, so that it starts no child that would be missed.
            self.signal_all(Signal::SIGSTOP);
            self.signal_all(Signal::SIGKILL);
            _ = self.child.lock().unwrap().take().map(|mut child| child.wait());
        }
    }

    pub fn freeze(&self) {
        self.signal_all(Signal::SIGSTOP);
    }

    pub fn thaw(&self) {
        self.signal_all(Signal::SIGCONT);
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id() as i32), signal).unwrap();
    }

    /// `None` while it runs.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        let mut child = self.child.lock().unwrap();
        let status = child.as_mut()?.try_wait().unwrap();
        // Its id may now go to another process.
        child.take_if(|_| status.is_some());
        status
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log).unwrap_or_default())
    }

    pub async fn logs(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.name), async || self.log().contains(text))
            .await;
    }

    pub async fn until_ready(&self, mut is_ready: impl AsyncFnMut() -> bool) {
        eventually(&format!("{} is ready", self.name), async || {
            assert_eq!(self.exit_status(), None, "{} has ended:\n{}", self.name, self.log());
            is_ready().await
        })
        .await;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- {} ---\n{}",
                self.name,
                lines[lines.len().saturating_sub(15)..].join("\n")
            );
        }
    }
}
