//! A classifier behind HTTP. Its threads share one predictor, and so one copy of the weights.
//!
//! ```sh
//! cargo run --release -p kernite-nn --example serve timm/resnet18.a1_in1k     # or a run's folder, or model.onnx
//! curl --data-binary @cat.jpg localhost:8080
//! ```

use std::error::Error;
use std::io::Read;
use std::{env, thread};

use kernite::Device;
use kernite_nn::{Guess, Precision, Predictor};
use serde_json::{Value, json};
use tiny_http::{Request, Response, Server};

const THREADS: usize = 4;
const MAX_BYTES: u64 = 32 << 20;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

fn classify(predictor: &Predictor, request: &mut Request) -> Result<Value> {
    let mut picture = Vec::new();
    if request.as_reader().take(MAX_BYTES + 1).read_to_end(&mut picture)? as u64 > MAX_BYTES {
        return Err(format!("the picture is larger than {} MiB", MAX_BYTES >> 20).into());
    }
    let prediction = predictor.predict_bytes(&[picture])?.remove(0)?;
    let entry =
        |guess: Guess| json!({ "label": predictor.model().class(guess.index), "probability": guess.probability });
    Ok(prediction.top(5).into_iter().map(entry).collect())
}

fn main() -> Result<()> {
    let model = env::args().nth(1).ok_or("usage: serve MODEL [ADDRESS]")?;
    let warn = &mut |warning| eprintln!("warning: {warning}");
    let predictor = Predictor::open(&Device::open("auto")?, &model, 1, Precision::F32, warn)?;
    let server = Server::http(env::args().nth(2).as_deref().unwrap_or("127.0.0.1:8080"))?;
    println!("Post a picture to http://{}", server.server_addr());
    thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| {
                for mut request in server.incoming_requests() {
                    let (status, body) = match classify(&predictor, &mut request) {
                        Ok(top) => (200, top),
                        Err(error) => (400, json!({ "error": error.to_string() })),
                    };
                    // A client that has gone needs no answer.
                    _ = request.respond(Response::from_string(format!("{body}\n")).with_status_code(status));
                }
            });
        }
    });
    Ok(())
}
