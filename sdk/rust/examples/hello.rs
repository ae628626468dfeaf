//! Run `ubdiag start`, then this, then `ubdiag show`.

use ubdiag::{Level, point, start};

fn main() {
    ubdiag::set_program_name("hello");
    for word in ["17", "4", "many"] {
        let mut stage = start!("Hello", "Parse");
        match word.parse::<u32>() {
            Ok(number) => {
                stage.next(point!("Hello", "Print", Level::KeyModule));
                println!("{number}");
                stage.end();
            }
            Err(_) => stage.fail(),
        }
    }
}
