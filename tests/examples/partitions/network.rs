//! Hosts on one bridge, each a network namespace.
//!
//! The namespaces have no names, and the bridge is in one of them. So the machine's own network is
//! never touched, and the kernel removes everything when the run ends, however it ends.
//!
//! A namespace belongs to a thread, so all of this needs a runtime with one.

use std::{fs::File, net::Ipv4Addr, os::fd::AsRawFd, process::Command, time::Duration};

use nix::sched::{CloneFlags, setns, unshare};
use tokio::{net::UdpSocket, time::MissedTickBehavior};
use weir_tests::HOST_IP;

/// The rate of a link that is delayed without netem: 8 Mbit/s.
const BYTES_PER_MILLISECOND: usize = 1000;

fn try_run(words: &str) -> Result<(), String> {
    let mut words = words.split(' ');
    let program = words.next().unwrap();
    let output = Command::new(program).args(words).output();
    let output = output.unwrap_or_else(|error| panic!("{program}: {error}; install iproute2"));
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

fn run(words: &str) {
    try_run(words).unwrap_or_else(|error| panic!("{words}: {error}"));
}

fn this_namespace() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

pub struct Host {
    pub ip: Ipv4Addr,
    namespace: File,
}

/// Moves the thread back when it is dropped.
struct Visit(File, Option<Ipv4Addr>);

impl Drop for Visit {
    fn drop(&mut self) {
        setns(&self.0, CloneFlags::CLONE_NEWNET).unwrap();
        HOST_IP.set(self.1);
    }
}

impl Host {
    /// Makes a namespace, and leaves the thread in it.
    fn new(number: u8) -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("making a network namespace needs root");
        run("ip link set lo up");
        Self { ip: Ipv4Addr::new(10, 77, 0, number), namespace: this_namespace() }
    }

    fn visit(&self) -> Visit {
        let visit = Visit(this_namespace(), HOST_IP.replace(Some(self.ip)));
        setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
        visit
    }

    /// Starts a server on this host. Other tasks would open their sockets here meanwhile, so it is
    /// for before the traffic starts.
    pub async fn start<T>(&self, server: impl Future<Output = T>) -> T {
        let _visit = self.visit();
        server.await
    }

    fn run(&self, words: &str) {
        let _visit = self.visit();
        run(words);
    }

    /// Sends its packets for `peer` to a hardware address that nobody has, so they vanish with no
    /// error, as in a real partition. The other direction still works.
    pub fn cut(&self, peer: &Self) {
        self.run(&format!("ip neigh replace {} lladdr 02:00:00:00:00:00 dev eth0", peer.ip));
    }

    pub fn heal(&self, peer: &Self) {
        self.run(&format!("ip neigh del {} dev eth0", peer.ip));
    }
}

pub struct Network {
    /// Has the bridge, and the thread: the clients and the application.
    hub: Host,
    hosts: u8,
    pub has_netem: bool,
}

impl Network {
    pub fn new() -> Self {
        let hub = Host::new(1);
        run("ip link add hub type bridge");
        run(&format!("ip address add {}/24 dev hub", hub.ip));
        run("ip link set hub up");
        HOST_IP.set(Some(hub.ip));
        let has_netem = try_run("tc qdisc add dev lo root netem delay 0ms").is_ok();
        Self { hub, hosts: 1, has_netem }
    }

    pub fn add_host(&mut self) -> Host {
        self.hosts += 1;
        let (port, host) = (format!("port{}", self.hosts), {
            let _back = self.hub.visit();
            Host::new(self.hosts)
        });
        let namespace = format!("/proc/{}/fd/{}", std::process::id(), host.namespace.as_raw_fd());
        run(&format!("ip link add {port} type veth peer name eth0 netns {namespace}"));
        run(&format!("ip link set {port} master hub up"));
        host.run(&format!("ip address add {}/24 dev eth0", host.ip));
        host.run("ip link set eth0 up");
        host
    }

    /// Delays what `host` sends by up to `milliseconds`, for as long as `meanwhile` takes.
    pub async fn delay<T>(
        &self,
        host: &Host,
        milliseconds: usize,
        meanwhile: impl Future<Output = T>,
    ) -> T {
        let output = if self.has_netem {
            host.run(&format!("tc qdisc add dev eth0 root netem delay {milliseconds}ms"));
            meanwhile.await
        } else {
            let rate = BYTES_PER_MILLISECOND * 8;
            host.run(&format!("tc qdisc add dev eth0 root tbf rate {rate}kbit burst 4k limit 4m"));
            tokio::select! {
                output = meanwhile => output,
                () = self.keep_congested(host, milliseconds) => unreachable!(),
            }
        };
        host.run("tc qdisc del dev eth0 root");
        output
    }

    /// Queues a burst on the host's slowed link, again and again. Its other packets wait behind it.
    async fn keep_congested(&self, host: &Host, milliseconds: usize) {
        let sink = UdpSocket::bind((self.hub.ip, 0)).await.unwrap();
        let mut bursts = tokio::time::interval(Duration::from_millis(milliseconds as u64 * 5 / 4));
        bursts.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            bursts.tick().await;
            let _visit = host.visit();
            // A socket for each 50 ms, because one socket may queue only so much.
            for _ in 0..milliseconds.div_ceil(50) {
                let socket = std::net::UdpSocket::bind((host.ip, 0)).unwrap();
                for _ in 0..50 {
                    socket
                        .send_to(&[0; BYTES_PER_MILLISECOND], sink.local_addr().unwrap())
                        .unwrap();
                }
            }
        }
    }
}
