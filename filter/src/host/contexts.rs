//! Receives Envoy's callbacks and hands them to the worker and its streams.

use std::rc::Rc;

use proxy_wasm::{
    hostcalls,
    traits::{Context, HttpContext, RootContext},
    types::{Action, ContextType, LogLevel},
};
use weir_core::{config::Config, http::Request};

use super::{
    ContextId, begin, enter,
    http::{self, Http, Side},
};
use crate::{
    redirect, request,
    stream::{Event, Flow, Stream},
    worker::Worker,
};

proxy_wasm::main! {{
    // This also sends any panic's message to Envoy's log.
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|id| Box::new(Root { id, worker: None, closing: false }));
}}

/// One configuration, on one of Envoy's workers.
struct Root {
    id: ContextId,
    worker: Option<Rc<Worker>>,
    /// A newer configuration has replaced this one, which stays until its tasks end.
    closing: bool,
}

impl Root {
    fn run(&mut self, event: impl FnOnce(&Worker)) {
        begin(self.id);
        let Some(worker) = &self.worker else { return };
        event(worker);
        worker.run();
        if self.closing && worker.is_idle() && enter(self.id) {
            self.closing = false;
            super::tick_every(0);
            let _ = hostcalls::done();
        }
    }
}

impl RootContext for Root {
    /// Envoy also runs this in VMs that never serve a request, so it changes nothing outside.
    fn on_configure(&mut self, _: usize) -> bool {
        begin(self.id);
        let json = self.get_plugin_configuration().unwrap_or_default();
        match (Config::parse(&json), super::random()) {
            (Ok(config), Some(seed)) => {
                http::keep_for_whole_request(&redirect::property(&config));
                self.worker = Some(Rc::new(Worker::new(config, seed)));
            }
            (Err(error), _) => log::error!("weir: the filter JSON is refused: {error}"),
            (_, None) => log::error!("weir: the VM is not allowed to call random_get"),
        }
        self.worker.is_some()
    }

    fn on_tick(&mut self) {
        self.run(Worker::on_tick);
    }

    fn on_queue_ready(&mut self, _: u32) {
        self.run(Worker::on_doorbell);
    }

    fn create_http_context(&self, id: ContextId) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(Filter { id, root: self.id, worker: self.worker.clone(), stream: None }))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(ContextType::HttpContext)
    }
}

impl Context for Root {
    fn on_http_call_response(&mut self, token: u32, _: usize, body_bytes: usize, trailers: usize) {
        self.run(|worker| {
            worker.callouts.finish(token, http::call_reply(body_bytes, trailers > 0));
        });
    }

    fn on_done(&mut self) -> bool {
        begin(self.id);
        self.closing = self.worker.as_ref().is_some_and(|worker| !worker.is_idle());
        if !self.closing {
            self.worker.iter().for_each(|worker| worker.metrics.flush());
            super::tick_every(0);
        }
        !self.closing
    }
}

/// One request.
struct Filter {
    id: ContextId,
    root: ContextId,
    worker: Option<Rc<Worker>>,
    /// `None` for a request that no rule is about.
    stream: Option<Stream>,
}

impl Filter {
    fn deliver(&self, side: Side, event: Event) -> Action {
        let (Some(worker), Some(stream)) = (&self.worker, &self.stream) else {
            return Action::Continue;
        };
        begin(self.id);
        let flow = stream.on_event(side, event, || worker.poll_request(self.id));
        if flow == Flow::Relay {
            let stream = stream.clone();
            worker.executor.spawn(async move { stream.relay() });
        }
        worker.end_callback();
        match flow {
            Flow::Continue => return Action::Continue,
            Flow::StopAll => http::stop_without_buffering(self.root),
            Flow::Pause | Flow::Relay => {}
        }
        Action::Pause
    }
}

impl HttpContext for Filter {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> Action {
        begin(self.id);
        if let Some((worker, http)) = self.worker.as_ref().zip(Http::of(self.id))
            && let request = Request::new(http.headers(Side::Request), !end)
            && request::is_guarded(&worker.config, &request)
        {
            let stream = self.stream.insert(Stream::new(self.id)).clone();
            worker.executor.add(self.id, request::handle(worker.clone(), stream, request));
        }
        self.deliver(Side::Request, Event::Headers { end })
    }

    fn on_http_request_body(&mut self, buffered: usize, end: bool) -> Action {
        self.deliver(Side::Request, Event::Body { buffered, end })
    }

    fn on_http_request_trailers(&mut self, _: usize) -> Action {
        self.deliver(Side::Request, Event::Trailers)
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> Action {
        self.deliver(Side::Response, Event::Headers { end })
    }

    fn on_http_response_body(&mut self, buffered: usize, end: bool) -> Action {
        self.deliver(Side::Response, Event::Body { buffered, end })
    }

    fn on_http_response_trailers(&mut self, _: usize) -> Action {
        self.deliver(Side::Response, Event::Trailers)
    }
}

impl Context for Filter {
    fn on_done(&mut self) -> bool {
        self.deliver(Side::Response, Event::Closed);
        true
    }
}
