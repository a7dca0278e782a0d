//! Scores a strong line two pixels off the true one, and a faint false line.

use veduta_kernels::Monitor;

fn main() -> veduta_kernels::Result<()> {
    let (width, height) = (481, 321);
    let (mut map, mut truth) = (vec![0; width * height], vec![0; width * height]);
    for y in 0..height {
        truth[y * width + 100] = 1;
        map[y * width + 102] = 200;
        map[y * width + 300] = 60;
    }
    let levels = [50, 150];
    let counts = veduta_bsds::count_matches(&map, width, &truth, &levels, &Monitor::default())?;
    for (level, counts) in levels.iter().zip(counts) {
        let recall = counts.recalled as f64 / counts.annotated as f64;
        let precision = counts.correct as f64 / counts.predicted as f64;
        println!("from level {level}: recall {recall:.2}, precision {precision:.2}");
    }
    Ok(())
}
