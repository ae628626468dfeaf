//! Building programs against the installed SDK, as their authors would.

use std::process::Command;

use ubdiag_tests::process::run;
use ubdiag_tests::{Host, Process, columns, number, row, stage};

const COUNTS: [&str; 6] = ["program", "module", "point", "good", "bad", "not"];

#[test]
fn the_c_header_is_what_the_rust_source_generates() {
    let header = stage::repository().join("sdk/include/ubdiag/ubdiag.h");
    let mut generated = Vec::new();
    cbindgen::generate(stage::repository().join("sdk/capi")).unwrap().write(&mut generated);
    if std::env::var_os("UBDIAG_WRITE_HEADER").is_some() {
        std::fs::write(&header, &generated).unwrap();
    }
    assert_eq!(std::fs::read_to_string(header).unwrap(), String::from_utf8(generated).unwrap(), "run 'make header'");
    let version = std::fs::read_to_string(stage::repository().join("sdk/include/ubdiag/version.h")).unwrap();
    assert!(version.contains(&format!("\"{}\"", ubdiag_protocol::RELEASE)));
}

fn cmake(host: &Host, source: &std::path::Path) {
    let prefix = format!("-DCMAKE_PREFIX_PATH={}", stage::prefix().display());
    run(host.command("cmake").args([&prefix, "-B", "build", "-S"]).arg(source)).success();
    run(host.command("cmake").args(["--build", "build"])).success();
}

#[test]
fn the_example_service_builds_with_cmake_and_shows_its_stages() {
    let host = Host::started();
    cmake(&host, &stage::repository().join("examples/cpp-service"));
    host.shell("printf '100000\\nx\\n7\\n' | build/checksum_service").success();
    let expected = ["Checksum 2 0 0", "Parse 2 1 0", "Reply 2 0 0", "Request 2 1 0"];
    assert_eq!(columns(&host.show(""), &COUNTS), expected.map(|row| format!("checksum_service Service {row}")));
}

#[test]
fn cmake_targets_have_what_users_scripts_look_for() {
    let host = Host::started();
    let lists = format!(
        r#"cmake_minimum_required(VERSION 3.16)
        project(user C)
        find_package(UbDiag 1.0 QUIET)
        if(UbDiag_FOUND)
            message(FATAL_ERROR "another major version matched")
        endif()
        find_package(UbDiag 0.5 CONFIG REQUIRED)
        find_package(UbDiag REQUIRED)
        foreach(property TYPE IMPORTED_LOCATION INTERFACE_COMPILE_DEFINITIONS)
            get_target_property(value UbDiag::ubdiag_lib ${{property}})
            file(APPEND ${{CMAKE_BINARY_DIR}}/found "${{value}}\n")
        endforeach()
        add_executable(counter {}/examples/c-service/main.c)
        target_link_libraries(counter UbDiag::ubdiag_static)"#,
        stage::repository().display()
    );
    std::fs::write(host.path("CMakeLists.txt"), lists).unwrap();
    cmake(&host, &host.path(""));
    let library = stage::prefix().canonicalize().unwrap().join("lib/libubdiag.so.3");
    let expected = format!(
        "SHARED_LIBRARY\n{}\nUBDIAG_ENABLE_PERCENTILE;UBDIAG_ENABLE_PERFLOG;UBDIAG_ENABLE_MEMPOINT;UBDIAG_ENABLE_OB_MEMORY;UBDIAG_ENABLE_OB_CACHE\n",
        library.display()
    );
    assert_eq!(std::fs::read_to_string(host.path("build/found")).unwrap(), expected);
    assert!(!host.shell("readelf -d build/counter").success().contains("ubdiag"));
    host.shell("echo a | build/counter").success();
    assert_eq!(
        columns(&host.show(""), &COUNTS),
        ["line_counter Counter Print 1 0 0", "line_counter Counter Read 1 0 1"]
    );
}

#[test]
fn c_builds_with_pkg_config() {
    let (host, lib) = (Host::started(), stage::prefix().join("lib"));
    let (lib, source) = (lib.display(), stage::repository().join("examples/c-service/main.c"));
    for compiler in ["gcc", "clang"] {
        let build = format!(
            "{compiler} -std=c99 -Wall -Wextra -Wpedantic -Wconversion -Werror {} -o counter",
            source.display()
        );
        host.shell(&format!("export PKG_CONFIG_PATH={lib}/pkgconfig; {build} $(pkg-config --cflags --libs ubdiag)"))
            .success();
        assert_eq!(host.shell(&format!("printf 'a\\nb\\n' | LD_LIBRARY_PATH={lib} ./counter")).success(), "1\n2\n");
    }
    assert_eq!(row(&host.show(""), "Print")["good"], 4);
}

fn build_interface(host: &Host, compiler: &str, flags: &[&str]) -> Command {
    let mut command = stage::compiler(compiler);
    run(command
        .args(["-fno-exceptions", "interface.cpp", "tableless.cpp", "-o"])
        .arg(host.path("interface"))
        .args(flags))
    .success();
    let mut program = host.command("./interface");
    program.env("LD_LIBRARY_PATH", stage::prefix().join("lib"));
    program
}

#[test]
fn every_form_of_the_cpp_interface_compiles_cleanly_and_records() {
    for (compiler, optimisation) in [("g++", "-O0"), ("g++", "-O2"), ("clang++", "-O0"), ("clang++", "-O2")] {
        let host = Host::started();
        run(&mut build_interface(&host, compiler, &[optimisation, "-lubdiag"])).success();
        let expected = ["interface Plugin Load 3 0 1", "interface Plugin Work 7 1 0", "interface unnamed key_77 1 0 0"];
        assert_eq!(columns(&host.show(""), &COUNTS), expected, "{compiler} {optimisation}");
    }
}

#[test]
fn each_header_compiles_alone() {
    let files = std::fs::read_dir(stage::prefix().join("include/ubdiag")).unwrap().flatten();
    for header in files.filter(|file| file.path().extension().unwrap() == "h") {
        let include = format!("-includeubdiag/{}", header.file_name().display());
        for disable in ["-UUBDIAG_DISABLE", "-DUBDIAG_DISABLE"] {
            let arguments =
                ["-fsyntax-only", "-DUBDIAG_PERF_DEF_FILE=\"plugin.def\"", disable, &include, "-xc++", "/dev/null"];
            run(stage::compiler("g++").args(arguments)).success();
        }
    }
}

#[test]
fn a_disabled_build_needs_no_library_and_leaves_no_symbol() {
    let host = Host::started();
    for compiler in ["g++", "clang++"] {
        for optimisation in ["-O0", "-O2"] {
            run(&mut build_interface(&host, compiler, &[optimisation, "-DUBDIAG_DISABLE"])).success();
            let symbols = host.shell("nm -C interface; readelf -d interface").success();
            // At -O0 the program's own functions name the type, in their parameters.
            let is_ours = |line: &&str| {
                if optimisation == "-O0" {
                    line.contains(" UbDiag::") || line.contains("ubdiag")
                } else {
                    line.to_lowercase().contains("ubdiag")
                }
            };
            assert_eq!(symbols.lines().find(is_ours), None, "{compiler} {optimisation}");
        }
    }
    assert_eq!(host.segments().len(), 0);
}

#[test]
fn libraries_with_their_own_def_files_keep_their_names_through_dlclose() {
    // Unoptimised and with the program's symbols exported, both have the same template instances to merge.
    stage::compile("driver_exported", &["driver.cpp", "-O0", "-rdynamic"]);
    for (name, linking) in [("plugin.so", "-O0"), ("plugin_static.so", "-l:libubdiag.a")] {
        stage::compile(name, &["-shared", "-fPIC", "plugin.cpp", linking, "-Wl,--as-needed"]);
        let host = Host::started();
        let mut driver = Process::spawn(host.command(&host.installed("driver_exported")).env("DRIVER_NAME", "app"));
        let load = format!("plugin {}", host.installed(name));
        for command in ["sequence 1 SE", &load, &load, "sequence 1 SE", "fork"] {
            assert!(!driver.ask(command).contains(' '));
        }
        driver.finish().success();
        let report = host.show("--filter *1,Plugin.*");
        assert_eq!(columns(&report, &["program", "module", "point", "good"])[0], "app Module0 Point1 2", "{name}");
        assert_eq!(row(&report, "Work")["good"], 4, "{name}");
    }
}

#[test]
fn rust_guards_cross_awaits_and_tracing_spans_become_points() {
    let host = Host::started();
    run(&mut host.command(env!("CARGO_BIN_EXE_rust_driver"))).success();
    let report = host.show("");
    let expected = [
        "Async Cancelled 1 0 0 1",
        "Async Reply 1 90 10 0",
        "Async Wait 1 100 0 0",
        "traced inner 3 4 1 0",
        "traced outer 1 5 0 0",
    ];
    assert_eq!(columns(&report, &["module", "point", "level", "good", "bad", "not"]), expected);
    assert!(number(&row(&report, "Wait")["min_ns"]) >= 20_000_000);
}

#[test]
fn the_disabled_feature_compiles_the_rust_sdk_away() {
    let host = Host::started();
    for (features, records) in [("disabled", false), ("", true)] {
        let build = [
            "build",
            "--locked",
            "--release",
            "-p",
            "ubdiag",
            "--example",
            "hello",
            "--features",
            features,
            "--target-dir",
        ];
        run(stage::build_command("cargo").args(build).arg(stage::target().join("features"))).success();
        let hello = stage::target().join("features/release/examples/hello");
        assert_eq!(run(&mut host.command(hello.to_str().unwrap())).success(), "17\n4\n");
        let symbols = run(Command::new("nm").arg("-C").arg(&hello)).success();
        assert_eq!((symbols.contains("ubdiag::"), host.segments().len() == 1), (records, records));
    }
}
