//! mosquitto, and an MQTT client whose every byte a test can choose.

use std::{fs, net::SocketAddr, process::Command};

use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::{Process, TIMEOUT, free_address, tools};

pub const PINGREQ: [u8; 2] = [0xc0, 0];
pub const PINGRESP: [u8; 2] = [0xd0, 0];
pub const DISCONNECT: [u8; 2] = [0xe0, 0];

/// It refuses a client that gives a username, because it knows none.
pub struct Mosquitto {
    pub process: Process,
    pub address: SocketAddr,
    _directory: TempDir,
}

impl Mosquitto {
    pub async fn start() -> Self {
        let (address, directory) = (free_address(), TempDir::new().unwrap());
        let (config, passwords) = (directory.path().join("conf"), directory.path().join("users"));
        // `user root` means that it stays whoever started it.
        let settings = format!(
            "listener {} {}\nallow_anonymous true\npassword_file {}\nuser root\nset_tcp_nodelay true\n\
             max_queued_messages 0\nmax_inflight_messages 0\nconnection_messages false\n",
            address.port(),
            address.ip(),
            passwords.display(),
        );
        fs::write(&config, settings).unwrap();
        fs::write(passwords, "").unwrap();
        let mut command = Command::new(tools::tool("mosquitto"));
        command.arg("-c").arg(config);
        let process = Process::spawn("mosquitto", command, directory.path().join("log"));
        process.until_ready(async || TcpStream::connect(address).await.is_ok()).await;
        Self { process, address, _directory: directory }
    }

    /// A client that gets every message, straight from the broker.
    pub async fn watch(&self) -> Device {
        let mut watcher = Device::connect(self.address, 4, "watcher").await;
        watcher.send(&watcher.subscribe(1, &["#"])).await;
        assert_eq!(watcher.next().await.unwrap()[0], 0x90);
        watcher
    }
}

pub fn packet(first: u8, parts: &[&[u8]]) -> Vec<u8> {
    let (body, mut packet) = (parts.concat(), vec![first]);
    prost::encoding::encode_varint(body.len() as u64, &mut packet);
    [packet, body].concat()
}

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

pub struct Device {
    pub socket: BufReader<TcpStream>,
    /// 3 is MQTT 3.1, and 4 is 3.1.1.
    level: u8,
}

impl Device {
    pub async fn open(address: SocketAddr, level: u8) -> Self {
        Self::on(TcpStream::connect(address).await.unwrap(), level)
    }

    /// Either end of a connection.
    pub fn on(socket: TcpStream, level: u8) -> Self {
        socket.set_nodelay(true).unwrap();
        Self { socket: BufReader::with_capacity(1024, socket), level }
    }

    pub async fn try_connect(address: SocketAddr, level: u8, client_id: &str) -> Option<Self> {
        let mut device = Self::open(address, level).await;
        device.send(&device.hello(client_id, None)).await;
        matches!(device.next().await?[..], [0x20, _, _, 0, ..]).then_some(device)
    }

    pub async fn connect(address: SocketAddr, level: u8, client_id: &str) -> Self {
        Self::try_connect(address, level, client_id).await.expect("the CONNECT is refused")
    }

    fn no_properties(&self) -> &'static [u8] {
        &[0][..usize::from(self.level == 5)]
    }

    pub fn hello(&self, client_id: &str, username: Option<&str>) -> Vec<u8> {
        let name = text(if self.level == 3 { "MQIsdp" } else { "MQTT" });
        let flags = [self.level, if username.is_some() { 0xc2 } else { 2 }, 0, 0];
        let login = username.map_or_default(|name| [text(name), text("hunter2")].concat());
        packet(0x10, &[&name, &flags, self.no_properties(), &text(client_id), &login])
    }

    /// `id` is left out at QoS 0.
    pub fn publish(&self, qos: u8, id: u16, topic: &str, payload: &[u8]) -> Vec<u8> {
        let id = &id.to_be_bytes()[..if qos > 0 { 2 } else { 0 }];
        packet(0x30 | qos << 1, &[&text(topic), id, self.no_properties(), payload])
    }

    pub fn subscribe(&self, id: u16, filters: &[&str]) -> Vec<u8> {
        let filters = Vec::from_iter(filters.iter().flat_map(|it| text(it).into_iter().chain([0])));
        packet(0x82, &[&id.to_be_bytes(), self.no_properties(), &filters])
    }

    /// A connection that is closed shows in [`Self::next`].
    pub async fn send(&mut self, bytes: &[u8]) {
        _ = self.socket.write_all(bytes).await;
    }

    /// The next packet, with its length cut to one byte. `None` once the connection is closed.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        let read = async {
            let (first, mut length) = (self.socket.read_u8().await?, 0);
            for shift in [0, 7, 14, 21] {
                let byte = self.socket.read_u8().await?;
                length |= usize::from(byte & 0x7f) << shift;
                if byte < 0x80 {
                    break;
                }
            }
            let mut packet = vec![first, length as u8];
            packet.resize(2 + length, 0);
            self.socket.read_exact(&mut packet[2..]).await.map(|_| packet)
        };
        tokio::time::timeout(TIMEOUT, read).await.expect("no packet comes").ok()
    }

    /// Sends QoS 1 publishes in one write, and gives the code of each PUBACK, until the connection ends.
    pub async fn publish_many(&mut self, count: u16, topic: &str) -> Vec<u8> {
        let all = (1..=count).flat_map(|id| self.publish(1, id, topic, id.to_string().as_bytes()));
        self.send(&Vec::from_iter(all)).await;
        let mut codes = Vec::new();
        for id in 1..=count {
            let Some(ack) = self.next().await else { break };
            assert_eq!((ack[0], &ack[2..4]), (0x40, &id.to_be_bytes()[..]), "out of order");
            codes.push(ack.get(4).copied().unwrap_or(0));
        }
        codes
    }

    /// For a watcher: the topic and payload of the next message.
    pub async fn message(&mut self) -> (String, Vec<u8>) {
        let packet = self.next().await.unwrap();
        let (topic, payload) =
            packet[4..].split_at(u16::from_be_bytes([packet[2], packet[3]]).into());
        (String::from_utf8(topic.into()).unwrap(), payload.into())
    }

    /// For a watcher: all that the broker has taken so far, each as `topic payload`.
    pub async fn messages(&mut self) -> Vec<String> {
        self.send(&self.publish(0, 0, "end", b"")).await;
        let mut messages = Vec::new();
        loop {
            match self.message().await {
                (topic, _) if topic == "end" => return messages,
                (topic, payload) => {
                    messages.push(format!("{topic} {}", String::from_utf8_lossy(&payload)));
                }
            }
        }
    }
}
