//! The bundled scene model from end to end, on one thread: from its file, and from pixels to an
//! answer or an evidence map.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use veduta::{ImageView, Photo, SceneModel};

const MODEL_PATH: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/../../python/veduta/bundled/places.veduta"
);
const BATCH_SIZE: usize = 8;

/// Ripples at many scales, so that windows spread over the vocabularies as a photo's do.
fn generate_image(width: usize, height: usize) -> Vec<u8> {
    let compute_sample = |index: usize| {
        let (x, y) = (
            (index / 3 % width) as f32 / width as f32,
            (index / 3 / width) as f32 / height as f32,
        );
        let ripples =
            (1..6).map(|octave| ((x * x + y * (octave as f32).sin()) * 3f32.powi(octave)).sin());
        (110.0 + 8.0 * (index % 3) as f32 + 22.0 * ripples.sum::<f32>()) as u8
    };
    (0..width * height * 3).map(compute_sample).collect()
}

fn benchmark_scene_model(criterion: &mut Criterion) {
    criterion.bench_function("open the bundled model", |bencher| {
        bencher.iter(|| SceneModel::open(MODEL_PATH).unwrap())
    });
    let model = SceneModel::open(MODEL_PATH).unwrap();
    for (width, height) in [(256, 256), (1024, 768)] {
        let pixels = generate_image(width, height);
        let prepare = || {
            model
                .prepare(ImageView::new(&pixels, width, height, 3).unwrap())
                .unwrap()
        };
        let mut group = criterion.benchmark_group(format!("{width}×{height}"));
        group.throughput(Throughput::Elements(1));
        group.bench_function("classify", |bencher| {
            bencher.iter(|| model.classify(&prepare()).unwrap())
        });
        group.bench_function("explain", |bencher| {
            bencher.iter(|| {
                model
                    .explain(&prepare(), None, None)
                    .unwrap()
                    .evidence_map(width, height)
                    .unwrap()
            })
        });
        group.throughput(Throughput::Elements(BATCH_SIZE as u64));
        group.bench_function("classify eight", |bencher| {
            bencher.iter(|| {
                model
                    .classify_batch(
                        &std::array::from_fn::<Photo, BATCH_SIZE, _>(|_| prepare()).each_ref(),
                    )
                    .unwrap()
            })
        });
    }
}

criterion_group!(benches, benchmark_scene_model);
criterion_main!(benches);
