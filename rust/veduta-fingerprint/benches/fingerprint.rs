//! The time to fingerprint a small photo, search for near duplicates, and reduce a large JPEG.
#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use jpeg_encoder::{ColorType, Encoder};
use veduta_fingerprint::{Fingerprint, compute_fingerprint, find_near_duplicates};
use veduta_jpeg::decode_block_means;
use veduta_kernels::Monitor;

fn generate_noise(length: usize) -> Vec<u8> {
    let hash_index = |i: u64| i.wrapping_mul(i).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (0..length as u64)
        .map(|i| 100 + (hash_index(i) >> 59) as u8)
        .collect()
}

fn run_benchmarks(criterion: &mut Criterion) {
    let pixels = generate_noise(256 * 256 * 3);
    criterion.bench_function("fingerprint 256x256x3", |bencher| {
        bencher.iter(|| compute_fingerprint(black_box(&pixels), 256, 3))
    });
    let fingerprints = generate_noise(2000 * size_of::<Fingerprint>());
    criterion.bench_function("near duplicates 2000", |bencher| {
        let (fingerprints, _) = fingerprints.as_chunks();
        bencher.iter(|| find_near_duplicates(black_box(fingerprints), &Monitor::default()))
    });
    let mut file = Vec::new();
    Encoder::new(&mut file, 89)
        .encode(&generate_noise(4000 * 3000 * 3), 4000, 3000, ColorType::Rgb)
        .expect("the buffer matches the dimensions");
    criterion.bench_function("block means 4000x3000", |bencher| {
        bencher.iter(|| decode_block_means(black_box(&file), false))
    });
}

criterion_group!(benches, run_benchmarks);
criterion_main!(benches);
