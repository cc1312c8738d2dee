//! An address that leads new connections to the current primary, as a managed store's does.

use std::net::SocketAddr;

use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    sync::watch,
};
use weir_tests::free_address;

pub async fn endpoint(primary: watch::Receiver<SocketAddr>) -> SocketAddr {
    let address = free_address();
    let listener = TcpListener::bind(address).await.unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let primary = *primary.borrow();
            tokio::spawn(async move {
                copy_bidirectional(&mut client, &mut TcpStream::connect(primary).await?).await
            });
        }
    });
    address
}
