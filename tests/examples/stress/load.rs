//! Clients that send for a while, and what they saw.

use std::time::{Duration, Instant};

use weir_tests::{Call, Client, join_all};

/// Multiplies the numbers of clients, devices and answers.
#[derive(Clone, Copy)]
pub struct Scale(pub f64);

impl Scale {
    pub fn of(self, full: usize) -> usize {
        ((full as f64 * self.0).round() as usize).max(2)
    }

    /// How long a load lasts: 8 s at full scale, and long enough for an outage to be noticed at any.
    pub fn duration(self) -> Duration {
        Duration::from_secs_f64((8.0 * self.0).max(3.0))
    }
}

pub struct Verdict {
    pub input: String,
    pub result: String,
    pub held: bool,
}

pub struct Sample {
    /// No two requests of one load have the same.
    pub number: usize,
    /// Since the load began.
    pub sent: Duration,
    pub outcome: String,
    pub bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub connections: usize,
    pub duration: Duration,
    /// How long each connection rests between requests.
    pub pause: Duration,
}

impl Load {
    pub fn new(connections: usize, duration: Duration) -> Self {
        Self { connections, duration, pause: Duration::ZERO }
    }

    pub fn paced(self, milliseconds: u64) -> Self {
        Self { pause: Duration::from_millis(milliseconds), ..self }
    }

    /// `request` is given each request's number.
    pub async fn run(
        self,
        proxy: &Client,
        request: impl Fn(&Client, usize) -> Call + Clone + Send + 'static,
    ) -> Vec<Sample> {
        let began = Instant::now();
        let connections = (0..self.connections).map(|first| {
            let (client, request) = (proxy.keep_alive(), request.clone());
            tokio::spawn(async move {
                let mut samples = Vec::new();
                for number in (first..).step_by(self.connections) {
                    let sent = began.elapsed();
                    if sent >= self.duration {
                        break;
                    }
                    let (outcome, bytes) = match request(&client, number).try_send().await {
                        Ok(response) => (response.outcome(), response.body.len()),
                        Err(_) => ("no answer".to_owned(), 0),
                    };
                    samples.push(Sample { number, sent, outcome, bytes });
                    tokio::time::sleep(self.pause).await;
                }
                samples
            })
        });
        join_all(connections).await.into_iter().flat_map(Result::unwrap).collect()
    }
}

/// How many of the outcomes start so.
pub fn count<'s>(samples: impl IntoIterator<Item = &'s Sample>, prefix: &str) -> usize {
    samples.into_iter().filter(|sample| sample.outcome.starts_with(prefix)).count()
}
