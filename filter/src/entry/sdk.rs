//! Connects the SDK's traits to [`Root`], [`HttpFilter`] and [`TcpFilter`].

use proxy_wasm::{
    traits::{Context, HttpContext, RootContext, StreamContext},
    types::{self, ContextType, LogLevel},
};

use super::{
    http::{Action, HttpFilter},
    root::Root,
    tcp::TcpFilter,
    worker::Vm,
};
use crate::{
    host::{
        abi::{Side, Transport},
        callout::ReplySize,
    },
    stream::Event,
};

/// A request makes dozens of small allocations, which the standard allocator is slow at.
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();

thread_local! {
    static VM: Vm = Vm::default();
}

proxy_wasm::main! {{
    // This also sends any panic's message to Envoy's log.
    proxy_wasm::set_log_level(LogLevel::Info);
    proxy_wasm::set_root_context(|id| Box::new(Root::new(id, VM.with(Vm::clone))));
}}

impl RootContext for Root {
    fn on_configure(&mut self, _: usize) -> bool {
        self.configure(&self.get_plugin_configuration().unwrap_or_default())
    }

    fn on_tick(&mut self) {
        self.tick();
    }

    fn on_queue_ready(&mut self, _: u32) {
        self.wake();
    }

    fn create_http_context(&self, id: u32) -> Option<Box<dyn HttpContext>> {
        Some(Box::new(self.new_filter(id)))
    }

    fn create_stream_context(&self, id: u32) -> Option<Box<dyn StreamContext>> {
        Some(Box::new(self.new_tcp_filter(id)))
    }

    fn get_type(&self) -> Option<ContextType> {
        Some(match self.transport() {
            Transport::Http => ContextType::HttpContext,
            Transport::Tcp => ContextType::StreamContext,
        })
    }
}

impl Context for Root {
    fn on_http_call_response(
        &mut self,
        id: u32,
        headers: usize,
        body_bytes: usize,
        trailers: usize,
    ) {
        self.finish_callout(id, ReplySize { headers, body_bytes, trailers });
    }

    fn on_done(&mut self) -> bool {
        self.close()
    }
}

impl From<Action> for types::Action {
    fn from(action: Action) -> Self {
        match action {
            Action::Continue => Self::Continue,
            Action::Pause => Self::Pause,
        }
    }
}

impl HttpContext for HttpFilter {
    fn on_http_request_headers(&mut self, _: usize, end: bool) -> types::Action {
        self.on_event(Side::Request, Event::Headers { end }).into()
    }

    fn on_http_request_body(&mut self, buffered: usize, end: bool) -> types::Action {
        self.on_event(Side::Request, Event::Body { buffered, end }).into()
    }

    fn on_http_request_trailers(&mut self, _: usize) -> types::Action {
        self.on_event(Side::Request, Event::Trailers).into()
    }

    fn on_http_response_headers(&mut self, _: usize, end: bool) -> types::Action {
        self.on_event(Side::Response, Event::Headers { end }).into()
    }

    fn on_http_response_body(&mut self, buffered: usize, end: bool) -> types::Action {
        self.on_event(Side::Response, Event::Body { buffered, end }).into()
    }

    fn on_http_response_trailers(&mut self, _: usize) -> types::Action {
        self.on_event(Side::Response, Event::Trailers).into()
    }
}

impl Context for HttpFilter {
    fn on_done(&mut self) -> bool {
        self.on_event(Side::Response, Event::Closed);
        true
    }
}

impl StreamContext for TcpFilter {
    fn on_new_connection(&mut self) -> types::Action {
        self.on_open().into()
    }

    fn on_downstream_data(&mut self, buffered: usize, end: bool) -> types::Action {
        self.on_event(Side::Request, Event::Body { buffered, end }).into()
    }

    fn on_upstream_data(&mut self, buffered: usize, end: bool) -> types::Action {
        self.on_event(Side::Response, Event::Body { buffered, end }).into()
    }
}

impl Context for TcpFilter {
    fn on_done(&mut self) -> bool {
        self.on_event(Side::Response, Event::Closed);
        true
    }
}
