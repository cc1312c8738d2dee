//! A slow network on loopback, for kernels with no `netem`.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use weir_tests::free_address;

/// Each way. Tokio's timers are too coarse for it.
const DELAY: Duration = Duration::from_micros(500);

/// An address from which a round trip to `target` takes a millisecond more. It holds up what
/// follows a delayed read, so it suits only a load of one connection.
pub fn distant(target: SocketAddr) -> SocketAddr {
    let address = free_address();
    let listener = TcpListener::bind(address).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(target) else { continue };
            let ways =
                [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)];
            for (from, to) in ways {
                thread::spawn(move || pass_on(from, to));
            }
        }
    });
    address
}

fn pass_on(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    while let count @ 1.. = from.read(&mut buffer)? {
        thread::sleep(DELAY);
        to.write_all(&buffer[..count])?;
    }
    to.shutdown(Shutdown::Write)
}
