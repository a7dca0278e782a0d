//! Trains a tree on the outline of one disc, then prints the contours of another.

use veduta_contour::{
    Channels, Forest, Sample, TreeSettings, compute_channels, detect_contours, grow_tree,
    suppress_non_maxima,
};
use veduta_image::ImageView;
use veduta_kernels::Monitor;

const SIDE: usize = 48;

fn compute_centre_distance(index: usize) -> f32 {
    ((index % SIDE) as f32 - 24.0).hypot((index / SIDE) as f32 - 24.0)
}

fn draw_disc(radius: f32) -> Vec<u8> {
    (0..SIDE * SIDE)
        .map(|index| {
            if compute_centre_distance(index) < radius {
                200
            } else {
                60
            }
        })
        .collect()
}

fn main() -> veduta_kernels::Result<()> {
    let monitor = Monitor::default();
    let planes = compute_channels(ImageView::new(&draw_disc(16.0), SIDE, SIDE, 1)?);
    let build_sample = |index| Sample {
        photo: 0,
        x: index % SIDE,
        y: index / SIDE,
        class: u8::from((compute_centre_distance(index) - 16.0).abs() < 1.0),
    };
    let samples: Vec<Sample> = (0..SIDE * SIDE).map(build_sample).collect();
    let settings = TreeSettings {
        features_per_node: 2000,
        min_samples_leaf: 5,
        contour_weight: 1.0,
        seed: 0,
    };
    let tree = grow_tree(
        &[Channels::new(&planes, SIDE)?],
        &samples,
        settings,
        &monitor,
    )?;

    let forest = Forest::new(&tree, 1)?;
    let map = detect_contours(
        &forest,
        ImageView::new(&draw_disc(12.0), SIDE, SIDE, 1)?,
        &[1.0],
        None,
        &monitor,
    )?;
    for row in suppress_non_maxima(&map, SIDE)?.chunks(SIDE) {
        let marks = row
            .iter()
            .map(|&strength| if strength > 0.3 { "##" } else { "  " });
        println!("{}", marks.collect::<String>());
    }
    Ok(())
}
