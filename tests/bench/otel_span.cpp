// What a sampled OpenTelemetry span with one attribute costs, with an exporter that throws it away.
#include <opentelemetry/sdk/trace/simple_processor_factory.h>
#include <opentelemetry/sdk/trace/span_data.h>
#include <opentelemetry/sdk/trace/tracer_provider_factory.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace sdk = opentelemetry::sdk;

struct Discard : sdk::trace::SpanExporter {
    using Recordable = std::unique_ptr<sdk::trace::Recordable>;
    Recordable MakeRecordable() noexcept override { return std::make_unique<sdk::trace::SpanData>(); }
    sdk::common::ExportResult Export(const opentelemetry::nostd::span<Recordable>&) noexcept override {
        return sdk::common::ExportResult::kSuccess;
    }
    bool ForceFlush(std::chrono::microseconds) noexcept override { return true; }
    bool Shutdown(std::chrono::microseconds) noexcept override { return true; }
};

int main() {
    const auto provider = sdk::trace::TracerProviderFactory::Create(
        sdk::trace::SimpleSpanProcessorFactory::Create(std::make_unique<Discard>()));
    const auto tracer = provider->GetTracer("bench");
    double times[21];
    for (double& time : times) {
        constexpr int kCalls = 50000;
        const auto began = std::chrono::steady_clock::now();
        for (int call = 0; call < kCalls; ++call) tracer->StartSpan("Stage", {{"peer", "node-2"}})->End();
        time = std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count() / kCalls;
    }
    std::sort(std::begin(times), std::end(times));
    std::printf("span %.1f\n", times[10]);
}
